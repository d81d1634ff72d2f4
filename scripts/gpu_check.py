"""Try all that depends on the device, in under ten minutes, with no network and no data: `make gpu-check`.

Every check runs in processes of its own, so a failure ends only that one. The JSON file is rewritten after each.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from vqtrain import TrainConfig
from vqtrain.checkpoints import WEIGHTS
from vqtrain.cli.main import keep_freed_memory
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.assembly import load_dataset
from vqtrain.device import choose_device
from vqtrain.learning.phases import transformer_phase
from vqtrain.policy.backbones import make_backbone
from vqtrain.policy.frozen_backbone import HUB_ID
from vqtrain.policy_io.native import write_tensors
from vqtrain.training import preparation
from vqtrain.training.cuda_graph import updater_for
from vqtrain.training.launch import launched
from vqtrain.video_writer import VideoWriter

PROJECT = Path(__file__).resolve().parent.parent
SECONDS_IN_ALL, SECONDS_FOR_ONE = 570, 150
SECONDS_TIMED, STEPS_PROFILED = 3, 2
N_EPISODES, EPISODE_LENGTH = 6, 60
CAMERAS = {"observation.images.top": (96, 128), "observation.images.wrist": (96, 128), "observation.image": (96, 96)}
TWO_CAMERAS, PUSHT_CAMERA = list(CAMERAS)[:2], list(CAMERAS)[2:]
DEVICE_TESTS = ["tests/policy/test_model.py", "tests/training/test_training.py", "tests/training/test_resume.py"]
DEVICE_TESTS += ["tests/training/test_cuda_graph.py"]


def write_dataset(root: Path) -> None:
    """Six joints that swing, and cameras that show the first as a bar."""
    rows = np.arange(N_EPISODES * EPISODE_LENGTH)
    joints = np.sin(rows[:, None] / np.arange(5, 11)).astype("f4")
    files = {"meta/info.json": json.dumps({"codebase_version": "v3.0", "fps": 30}).encode()}
    for key, size in CAMERAS.items():
        video = VideoWriter(30)
        for position in (joints[:, 0] + 1) / 2 * size[1]:
            video.add(np.tile(np.where(np.arange(size[1]) < position, 220, 40).astype("u1")[:, None], (size[0], 1, 3)))
        files[f"videos/{key}/file-000.mp4"] = video.finish()
    for name, content in (files | {"data/file-000.parquet": b""}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    columns = {"observation.state": list(joints), "action": list(np.roll(joints, -1, axis=0))}
    pq.write_table(pa.table(columns | {"episode_index": rows // EPISODE_LENGTH}), root / "data/file-000.parquet")


def write_weights(hub_cache: Path) -> None:
    """Random ones, where the default encoder looks for ImageNet's. They cost the same, and need no network."""
    name, revision = HUB_ID.split("@")
    folder = hub_cache / f"models--{name.replace('/', '--')}" / "snapshots" / revision
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    write_tensors(folder / WEIGHTS, make_backbone(PolicyConfig(vision_backbone="resnet18")).state_dict())


def time_a_step(recipe: str | None, cameras: list[str], device: str, flags: dict) -> dict:
    """A phase-2 update. The host's time is that of launching it; when it is most of the step's, the device idles."""
    keep_freed_memory()
    data = {"root": "data", "camera_keys": cameras}
    config = TrainConfig.load(recipe, dataset=data, policy={"device": device}, **flags)
    start = preparation.Start()
    with launched(config) as launch:
        request = preparation.data_request(config, start, None)
        plan = preparation.plan_run(config, start, request, load_dataset(request), launch)
        parts = preparation.build(plan, start, launch)
        batches = parts.batches
        phase = transformer_phase(parts.model, plan.setup)
        updater = updater_for(phase, launch, plan)
        batches.prepare_features(phase.model)  # The timed steps are early ones, so they also encode frames.
        stream = zip(phase.steps, batches.stream(phase.steps, 0, True), strict=True)

        def take(n_steps: int) -> tuple[float, float]:
            started = time.perf_counter()
            for _ in range(n_steps):
                updater.update(*next(stream))
            launched_at = time.perf_counter()
            updater.metrics()  # Waits for the device.
            return (launched_at - started) / n_steps, (time.perf_counter() - started) / n_steps

        take(5 if launch.records_graphs else 2)
        host, step = take(min(200, max(1, round(SECONDS_TIMED / take(1)[1]))))
        with torch.profiler.profile() as profile:
            take(STEPS_PROFILED)
    events = profile.key_averages()
    kernels = [event for event in events if event.device_type != torch.autograd.DeviceType.CPU]

    def milliseconds(chosen: list, side: str) -> dict[str, float]:
        times = {event.key[:80]: getattr(event, f"self_{side}_time_total") / 1e3 / STEPS_PROFILED for event in chosen}
        return {"total": sum(times.values())} | dict(sorted(times.items(), key=lambda item: -item[1])[:10])

    return {
        "step_ms": 1e3 * step,
        "host_ms": 1e3 * host,
        "profile_host_ms": milliseconds(events, "cpu"),
        "profile_device_ms": milliseconds(kernels, "device") if kernels else None,
    }


class Checks:
    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.folder, self.deadline = device, folder, 0.0

    def all(self) -> dict[str, Callable[[], object]]:
        """The slowest come last, so that they are the ones to go if time runs out."""
        return {
            "float32": partial(self.train, "no", False),
            "bf16": partial(self.train, "bf16", False),
            "resume": self.resume,
            "auto_and_cpu": self.auto_and_cpu,
            "default_step": partial(self.step, None, TWO_CAMERAS),
            "lerobot_step": partial(self.step, "pusht_lerobot", PUSHT_CAMERA),
            "cuda_graph": partial(self.same_with, "--cuda_graph=true"),
            "default_step_graphed": partial(self.step, None, TWO_CAMERAS, cuda_graph=True),
            "lerobot_step_graphed": partial(self.step, "pusht_lerobot", PUSHT_CAMERA, cuda_graph=True),
            "tests": self.tests,
            "float32_compiled": partial(self.train, "no", True),
            "bf16_compiled": partial(self.train, "bf16", True),
        }

    def python(self, *arguments: str) -> str:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(PROJECT / "src"), *sys.path]),
            "VQTRAIN_CACHE": str(self.folder / "cache"),
            "VQTRAIN_TEST_DEVICE": self.device,
            "HF_HUB_CACHE": str(self.folder / "hub"),
            "HF_HUB_OFFLINE": "1",
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(
            [sys.executable, *arguments], cwd=self.folder, env=environment, process_group=0, **pipes
        ) as process:
            try:
                printed = process.communicate(timeout=self.deadline - time.monotonic())[0]
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)  # The compiler's and pytest's workers too.
                printed = process.communicate()[0] + "\nOut of time."
        # On CUDA, a flag that is ignored would pass its check unseen.
        if process.returncode or (self.device.startswith("cuda") and "is ignored:" in printed):
            raise RuntimeError(printed[-6000:])
        return printed

    def vqtrain(self, run: str, device: str, *flags: str) -> tuple[str, list[dict]]:
        """The summary's line on the device, and the logged updates."""
        common = [
            "--dataset.root=data",
            f"--dataset.camera_keys={','.join(TWO_CAMERAS)}",
            "--batch_size=16",
            "--log_freq=1",
        ]
        printed = self.python("-m", "vqtrain", *common, f"--output_dir={run}", f"--policy.device={device}", *flags)
        lines = map(json.loads, (self.folder / run / "metrics.jsonl").read_text().splitlines())
        said = next(line.split(maxsplit=1)[1] for line in printed.splitlines() if line.startswith("  device"))
        return said, [line for line in lines if "loss" in line]

    def train(self, precision: str, is_compiled: bool) -> dict:
        flags = [
            "--steps=80",
            "--policy.n_vqvae_training_steps=40",
            f"--mixed_precision={precision}",
            f"--compile={is_compiled}",
        ]
        said, lines = self.vqtrain(f"{precision}-{is_compiled}", self.device, *flags)
        found: dict = {"device": said}
        for phase in ("vqvae", "transformer"):
            losses = [line["loss"] for line in lines if line["phase"] == phase]
            found[phase] = first, last = np.mean(losses[:5]), np.mean(losses[-5:])
            if not last < first:
                raise RuntimeError(f"The {phase} loss did not fall: {losses}")
        return found

    def resume(self) -> list[str]:
        """From the device to the CPU and back."""
        found = []
        for device, steps in ((self.device, 8), ("cpu", 12), (self.device, 16)):
            said, lines = self.vqtrain("resumed", device, "--resume=true", f"--steps={steps}")
            if [line["step"] for line in lines] != list(range(1, steps + 1)):
                raise RuntimeError(f"On {device}, the run did not go on to step {steps}: {lines}")
            found.append(said)
        return found

    def same_with(self, flag: str, *flags: str) -> dict:
        """A flag that is for speed must leave the losses as they were."""
        common = ["--steps=24", "--policy.n_vqvae_training_steps=12", "--cudnn_deterministic=true", *flags]
        plain, flagged = (
            [line["loss"] for line in self.vqtrain(f"{flag[2:]}-{len(more)}", self.device, *common, *more)[1]]
            for more in ([], [flag])
        )
        if not np.allclose(flagged, plain, rtol=0.02):
            raise RuntimeError(f"With {flag} the losses are {flagged}, and without it {plain}.")
        return {"largest_difference": np.abs(np.subtract(flagged, plain)).max()}

    def auto_and_cpu(self) -> dict[str, str]:
        found = {asked: self.vqtrain(asked, asked, "--steps=4")[0] for asked in ("auto", "cpu")}
        kind = self.device.partition(":")[0]
        if not (found["cpu"].startswith("cpu") and (kind == "cpu" or found["auto"].startswith(kind))):
            raise RuntimeError(f"The wrong device was taken: {found}")
        return found

    def step(self, recipe: str | None, cameras: list[str], **flags: bool) -> dict:
        call = f"gpu_check.time_a_step({recipe!r}, {cameras!r}, {self.device!r}, {flags!r})"
        self.python("-c", f"import gpu_check, json, pathlib; pathlib.Path('step.json').write_text(json.dumps({call}))")
        return json.loads((self.folder / "step.json").read_text())

    def tests(self) -> str:
        files = [str(PROJECT / file) for file in DEVICE_TESTS]
        return self.python(
            "-m", "pytest", "-q", "--tb=short", "--numprocesses=auto", "--maxprocesses=8", *files
        ).splitlines()[-1]


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu_check.json"))
    parser.add_argument("--only", nargs="+", choices=list(Checks("", Path()).all()), help="these checks alone")
    options = parser.parse_args()
    device = str(choose_device("auto").device) if options.device == "auto" else options.device
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") and torch.cuda.is_available() else None
    results: dict = {
        "device": device,
        "gpu": name,
        "torch": torch.__version__,
        "system": platform.platform(),
        "checks": {},
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(Path(folder, "data"))
        write_weights(Path(folder, "hub"))
        checks = Checks(device, Path(folder))
        for title, check in checks.all().items():
            if options.only and title not in options.only:
                continue
            began = time.monotonic()
            checks.deadline = min(began + SECONDS_FOR_ONE, started + SECONDS_IN_ALL)
            try:
                outcome = {"passed": True, "found": check()}
            except Exception as error:
                outcome = {"passed": False, "error": str(error)}
            results["checks"][title] = outcome | {"seconds": round(time.monotonic() - began, 1)}
            options.output.write_text(json.dumps(results, indent=2) + "\n")
            print(f"{title}: {'passed' if outcome['passed'] else 'FAILED'}", flush=True)
    print(f"Wrote {options.output}")
    return int(not all(outcome["passed"] for outcome in results["checks"].values()))


if __name__ == "__main__":
    sys.exit(main())
