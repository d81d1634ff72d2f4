"""Other platforms' rules, imposed on this one. None of this shows that the real ones work."""

import contextlib
import errno
import os
import re
import shlex
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from vqtrain import locks, shell
from vqtrain.device import Choice
from vqtrain.learning.losses import TransformerLoss
from vqtrain.policy.frozen_backbone import FrozenBackbone
from vqtrain.training import preflight

from support import finish, make_batch, make_model, metrics, saved, tiny, write_dataset

aten = torch.ops.aten


class ApplesFaults(TorchDispatchMode):
    """Wrong gradients from BatchNorm with channels last, and wrong attention to strided keys or values."""

    def __init__(self):
        super().__init__()
        self.met = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation is aten.native_batch_norm_backward.default and not all(t.is_contiguous() for t in args[:2]):
            self.met.add("BatchNorm")
            result[0].neg_()
        if operation is aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.met |= {"attention" for tensor in args[1:3] if not tensor.is_contiguous()}
        return result


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["foreground", "resnet18"])
def test_on_mps_the_faulty_kernels_are_avoided(monkeypatch, backbone):
    def gradients():
        model = make_model(vision_backbone=backbone, dropout=0)
        TransformerLoss(model)(make_batch(model)).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    expected = gradients()
    with ApplesFaults() as unaware:
        gradients()
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    with ApplesFaults() as aware:
        found = gradients()
    assert (unaware.met, aware.met) == ({"BatchNorm", "attention"}, set())
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_device_that_disagrees_with_the_cpu_stops_before_step_1(cli, toy, monkeypatch, is_faulty):
    gpu, results = torch.device("cpu:0"), preflight._results

    def on_either(model, batch, device, *others):
        if not (is_faulty and device == gpu):
            return results(model, batch, device, *others)
        with ApplesFaults():
            return results(model, batch, device, *others)

    monkeypatch.setattr("vqtrain.training.launch.choose_device", lambda *a, **k: Choice(gpu, "as asked"))
    monkeypatch.setattr(preflight, "_results", on_either)
    printed = cli(*tiny(toy, "run", steps=2, device="cpu"), "--policy.vision_backbone=small", status=2 * is_faulty)
    assert ("the gradient of cameras.0.backbone" in printed and "--policy.device=cpu" in printed) == is_faulty
    assert Path("run").exists() != is_faulty


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["frozen", "small", "resnet50"])
def test_rounding_is_no_disagreement(monkeypatch, backbone):
    """Other kernels, and the other layout in memory, stand in for another device."""
    model, results = make_model(vision_backbone=backbone), preflight._results

    def on_either(model, batch, device):
        with monkeypatch.context() as patch:
            if device.index is not None:
                patch.setattr(torch.Tensor, "is_mps", True, raising=False)
                patch.setattr(torch.backends.mkldnn, "enabled", False)
            return results(model, batch, device)

    monkeypatch.setattr(preflight, "_results", on_either)
    setup = SimpleNamespace(transformer_steps=range(1, 2), optimizer="muon")
    assert preflight.largest_difference(model, make_batch(model, size=2), setup, torch.device("cpu:0"))[1] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        (aten._fused_adamw_, "the (update|average) of"),
        (aten.baddbmm, r"of \S+weight"),
        (aten._foreach_lerp_, "the average of"),
    ],
)
def test_a_device_whose_optimizer_or_average_is_wrong_is_refused_unless_overruled(cli, toy, monkeypatch, kernel, named):
    class Skipping(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            # Muon's momenta pass through the average's kernel too, with one weight for all.
            if operation.overloadpacket is kernel and operation is not aten._foreach_lerp_.Scalar:
                return args[0].clone() if kernel is aten.baddbmm else None
            return operation(*args, **(kwargs or {}))

    def on_either(model, setup, device, updates=preflight._updates):
        with Skipping() if device.index is not None else contextlib.nullcontext():
            return updates(model, setup, device)

    monkeypatch.setattr("vqtrain.training.launch.choose_device", lambda *a, **k: Choice(torch.device("cpu:0"), ""))
    monkeypatch.setattr(preflight, "_updates", on_either)
    assert re.search(named, cli(*tiny(toy, "run", steps=2, device="cpu"), status=2))
    cli(*tiny(toy, "run", steps=2, device="cpu"), "--device_tolerance=null")


@pytest.fixture
def held_open(monkeypatch):
    """As on Windows: a file that is open or mapped cannot be replaced or removed, nor its folder be moved."""
    held = set()

    def in_use():
        mapped = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
        return [*map(Path.absolute, held), *(Path(name) for name in mapped if "/run/" in name)]

    def guarded(function):
        def call(*paths, **options):
            if any(file.is_relative_to(Path(path).absolute()) for path in paths for file in in_use()):
                raise PermissionError(13, "Access is denied", paths[0], None, paths[-1])
            return function(*paths, **options)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    return held


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_on_windows_open_files_do_not_end_a_run(cli, held_open):
    flags = ["--config_path=demo", "--output_dir=run", "--resume=true", "--keep_checkpoints=1", "--save_freq=2"]
    flags += ["--eval.n_episodes=1", "--eval.n_videos=1", "--batch_size=2", "--policy.n_vqvae_training_steps=2"]
    flags += ["--env.episode_length=3"]  # Too short to succeed by luck, which would keep a checkpoint as the best.
    cli(*flags, "--steps=4")
    [video] = Path("run/videos").iterdir()
    held_open |= {video, Path("run/eval.json"), Path("run/metrics.jsonl")}
    assert f"{video} is open in another program" in cli(*flags, "--steps=8")
    assert saved("run") == [4, 8]
    assert metrics("run")[-1]["step"] == 8


@pytest.mark.slow
def test_on_windows_a_virus_scanner_only_delays_a_checkpoint(cli, toy, monkeypatch):
    looked_at = set()

    def after_a_look(function):
        def call(source, target):
            if str(source).endswith(".partial") and source not in looked_at:
                looked_at.add(source)
                raise PermissionError(13, "Access is denied", source, None, target)
            function(source, target)

        return call

    for name in ("replace", "rename"):
        monkeypatch.setattr(os, name, after_a_look(getattr(os, name)))
    cli(*tiny(toy, "run"))
    assert saved("run")[-1] == 8
    assert Path("run/checkpoints/.000008.partial") in looked_at


@pytest.mark.slow
def test_on_mps_no_two_threads_encode_at_once(cli, toy, monkeypatch):
    inside, counts, forward = [], [], FrozenBackbone.forward

    def watched(trunk, pixels):
        inside.append(1)
        time.sleep(0.01)
        counts.append(len(inside))
        inside.pop()
        return forward(trunk, pixels)

    monkeypatch.setattr(FrozenBackbone, "forward", watched)
    monkeypatch.setattr(
        "vqtrain.learning.feature_cache.features.ThreadPoolExecutor",
        lambda _, **options: ThreadPoolExecutor(3, **options),
    )
    most = {}
    for is_mps in (False, True):
        monkeypatch.setattr(torch.Tensor, "is_mps", is_mps, raising=False)
        cli(*tiny(toy, f"run_{is_mps}", steps=4, device="cpu"))
        most[is_mps] = max(counts)
        counts.clear()
    assert most[True] == 1 < most[False]


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS])
def without_locks(request, monkeypatch):
    """As on NFS without its lock service, and on Lustre without flock."""

    def refuse(*arguments):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)


@pytest.mark.slow
def test_without_locks_a_live_run_keeps_its_folder_and_a_dead_one_does_not(cli, toy, without_locks, empty_cache):
    Path("run").mkdir()
    with locks.lock_at(Path("run/.lock")):
        assert "Another run is writing" in cli(*tiny(toy, "run"), status=2)
        claim = Path("run/.lock.lease").read_bytes()
    Path("run/.lock.lease").write_bytes(claim.replace(socket.gethostname().encode(), b"another-node"))
    cli(*tiny(toy, "run"))
    assert saved("run")[-1] == 8


def test_on_windows_a_printed_mapping_needs_no_escaped_quotes(monkeypatch):
    cameras = {"it's front": {"index_or_path": "CAMERA", "fps": 30, "use_depth": True}}
    monkeypatch.setattr(shell.platform, "system", lambda: "Windows")
    assert '"' not in shell.mapping(cameras)
    assert yaml.safe_load(shell.mapping(cameras)) == cameras


def windows_words(line):
    """Split a command line by the rules of Microsoft's C runtime."""
    words, word, is_quoted, n_slashes, rest = [], None, False, 0, list(f"{line} ")
    while rest:
        if (character := rest.pop(0)) == "\\":
            word, n_slashes = word or "", n_slashes + 1
        elif character == '"':
            word = (word or "") + "\\" * (n_slashes // 2)
            if n_slashes % 2 or (is_quoted and rest[0] == '"' and rest.pop(0)):
                word += '"'
            else:
                is_quoted = not is_quoted
            n_slashes = 0
        elif character == " " and not is_quoted:
            words += [word + "\\" * n_slashes] if word is not None else []
            word, n_slashes = None, 0
        else:
            word, n_slashes = (word or "") + "\\" * n_slashes + character, 0
    return words


@pytest.mark.parametrize(("system", "split"), [("Linux", shlex.split), ("Windows", windows_words)])
@given(words=st.lists(st.text("a '\"\\[,=", max_size=6), max_size=3))
def test_a_printed_command_splits_into_its_words(system, split, words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("platform.system", lambda: system)
        assert split(shell.command(words)) == words


def test_on_windows_a_printed_flag_has_double_quotes(cli, tmp_path, monkeypatch):
    root = write_dataset(tmp_path / "data", version="v2.1")
    next(root.rglob("episode_000001.mp4")).write_bytes(b"")
    monkeypatch.setattr(shell.platform, "system", lambda: "Windows")
    assert '--dataset.exclude_episodes="[1]"' in cli(*tiny(root, "run"), status=2)


WITHOUT_DISTRIBUTED = """
import sys

class Remover:
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed":
            for part in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                vars(sys.modules["torch._C"]).pop(part, None)

sys.meta_path.insert(0, Remover())
import torch
from vqtrain.cli.main import run

assert not torch.distributed.is_available()
run()
"""


@pytest.mark.slow
def test_a_torch_built_without_distributed_trains(cli, toy):
    finish([sys.executable, "-c", WITHOUT_DISTRIBUTED, *tiny(toy, "without", steps=3)])
    cli(*tiny(toy, "with", steps=3))
    assert metrics("without") == metrics("with")
