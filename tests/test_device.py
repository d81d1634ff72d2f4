"""GPUs are faked here: only torch's report of which devices are present is replaced."""

import json
import sys
from pathlib import Path

import pytest
import torch

from vqtrain import Policy, TrainConfig
from vqtrain.device import choose_device
from vqtrain.errors import UsageError
from vqtrain.training.launch import launched

from support import edit_json, finish, tiny


@pytest.fixture
def machine(monkeypatch):
    def has(cuda=0, mps=0, xpu=0, nvidia=False, cards=((9, 0), (9, 0))):
        for module, count in ((torch.cuda, cuda), (torch.xpu, xpu)):
            monkeypatch.setattr(module, "is_available", lambda count=count: count > 0)
            monkeypatch.setattr(module, "device_count", lambda count=count: count)
            monkeypatch.setattr(module, "set_device", lambda device: None)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps > 0)
        monkeypatch.setattr("vqtrain.device._has_nvidia_gpu", lambda: nvidia)
        monkeypatch.setattr("accelerate.state.check_cuda_p2p_ib_support", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
        monkeypatch.setattr(torch.version, "cuda", "13.0" if cuda else None)

    return has


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("request_", ["auto", None])
@pytest.mark.parametrize(
    ("present", "wanted"),
    [({"cuda": 2, "mps": 1, "xpu": 1}, "cuda:0"), ({"mps": 1, "xpu": 1}, "mps"), ({"xpu": 1}, "xpu:0"), ({}, "cpu")],
)
def test_auto_takes_the_best_device_without_a_warning(machine, capsys, request_, present, wanted):
    machine(**present)
    assert choose_device(request_).device == torch.device(wanted)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("asked", "wanted"), [("cpu", "cpu"), ("cuda:1", "cuda:1"), ("mps", "mps"), ("xpu", "xpu:0")])
def test_accelerate_gets_the_device_that_was_asked_for(machine, asked, wanted):
    machine(cuda=2, mps=1, xpu=1)
    config = TrainConfig()
    config.policy.device = asked
    with launched(config) as launch:
        assert launch.device == launch.accelerator.device == torch.device(wanted)


@pytest.mark.slow
def test_cpu_means_the_cpu_where_accelerate_would_take_a_gpu(cli, toy, monkeypatch):
    monkeypatch.setattr("vqtrain.device._count", lambda kind: 1)
    monkeypatch.setattr("accelerate.state.PartialState.default_device", torch.device("meta"))
    assert "cpu (as asked)" in cli(*tiny(toy, "run", device="cpu"))


def test_each_rank_takes_its_own_gpu(machine, monkeypatch):
    machine(cuda=2, mps=1)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert (
        choose_device("auto", as_rank=True).device
        == choose_device("cuda", as_rank=True).device
        == torch.device("cuda:1")
    )
    for asked, message in (("cuda:1", "every process of the launcher on one GPU"), ("mps", "cannot train together")):
        with pytest.raises(UsageError, match=message):
            choose_device(asked, as_rank=True)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(UsageError, match="no cuda:2"):
        choose_device("auto", as_rank=True)


@pytest.mark.parametrize(
    ("present", "asked", "cause"),
    [
        ({}, "cuda", "no NVIDIA GPU was found"),
        ({"nvidia": True}, "cuda", "there is an NVIDIA GPU, but this PyTorch"),
        ({"cuda": 1}, "cuda:1", "shows 1 cuda device"),
        ({}, "mps", "Apple silicon"),
        ({}, "xpu", "no Intel GPU"),
        ({}, "gpu", "takes auto, cpu, cuda"),
    ],
)
def test_a_missing_device_is_an_error_with_its_cause(machine, cli, toy, present, asked, cause):
    machine(**present)
    assert cause in cli(*tiny(toy, "run", device=asked), status=2)
    assert not Path("run").exists()


def test_auto_explains_an_nvidia_gpu_beside_a_cpu_build(machine):
    machine(nvidia=True)
    assert "built without CUDA" in choose_device("auto").reason


@pytest.mark.parametrize(
    ("cards", "wanted"),
    [([(7, 0)], "cpu"), ([(6, 1), (8, 6)], "cuda:1"), ([(10, 0)], "cpu"), ([(8, 9)], "cuda:0"), ([(13, 0)], "cuda:0")],
)
def test_auto_skips_a_card_without_kernels_and_says_why(machine, cards, wanted):
    machine(cuda=len(cards), cards=cards)
    device, reason = choose_device("auto")
    assert device == torch.device(wanted)
    assert ("no kernels for cuda:0, which is sm_{}{}".format(*cards[0]) in reason) == (wanted != "cuda:0")
    if wanted != "cuda:0":
        with pytest.raises(UsageError, match="no kernels"):
            choose_device("cuda")


@pytest.mark.slow
def test_a_robots_program_is_warned_of_a_skipped_card(machine, capsys, reaching):
    for cards, device, is_warned in (([(7, 0)], "auto", True), ([(7, 0)], "cpu", False), ([], "auto", False)):
        machine(cuda=len(cards), cards=cards)
        Policy.from_pretrained(reaching[1], device)
        assert ("no kernels for cuda:0" in capsys.readouterr().err) == is_warned


@pytest.mark.slow
@pytest.mark.parametrize(
    "habit",
    [
        "",
        "torch.set_float32_matmul_precision('medium'); B.cudnn.allow_tf32 = False",
        "B.cuda.matmul.fp32_precision = 'tf32'; B.cudnn.conv.fp32_precision = 'ieee'",
        "B.fp32_precision = 'ieee'",
    ],
)
def test_the_callers_settings_come_back_whichever_interface_made_them(habit):
    program = f"""if True:
        import torch
        from vqtrain.policy.precision import tf32
        from vqtrain.training.launch import _tuned
        B, torch.cuda.set_device = torch.backends, lambda device: None
        {habit}
        def older(read):
            try:
                return read()
            except RuntimeError:
                return "unreadable"
        def settings():
            newer = [own.fp32_precision for own in (B.cuda.matmul, B.mkldnn.matmul, B.cudnn.conv, B.cudnn.rnn)]
            rest = B.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
            return newer, rest, older(torch.get_float32_matmul_precision), older(lambda: B.cudnn.allow_tf32)
        before = settings()
        for is_deterministic in (False, True):
            with _tuned(torch.device("cuda"), is_deterministic):
                with tf32(False):
                    assert not (B.cuda.matmul.allow_tf32 or B.cudnn.allow_tf32)
                assert B.cuda.matmul.allow_tf32 == B.cudnn.allow_tf32 == B.cudnn.benchmark != is_deterministic
            assert settings() == before, (settings(), before)
        if B.fp32_precision == "ieee":
            B.fp32_precision = "tf32"
            assert settings()[0] == ["tf32"] * 4, "They no longer follow the setting that they inherited."
        """
    finish([sys.executable, "-c", program])


@pytest.mark.slow
def test_a_resume_or_a_load_resolves_the_device_again(machine, cli, toy, monkeypatch):
    cli(*tiny(toy, "run", device="cpu"))
    for file in Path("run").rglob("train_config.json"):
        assert json.loads(file.read_text())["policy"]["device"] == "auto"
    edit_json(Path("run/train_config.json"), lambda config: config["policy"].update(device="cuda:7"))
    machine()
    assert "cpu (auto" in cli("--resume=true", "--output_dir=run", "--steps=9")

    machine(cuda=1)
    moved_to = []

    class Moved(Exception):
        pass

    def to(model, device=None, **options):
        if device is not None:
            moved_to.append(device)
            raise Moved

    monkeypatch.setattr("vqtrain.policy.model.VQBeT.to", to)
    with pytest.raises(Moved):
        cli("--resume=true", "--output_dir=run", "--steps=10")
    with pytest.raises(Moved):
        Policy.from_pretrained("run")
    assert moved_to == [torch.device("cuda:0")] * 2
