"""The whole wait for 50 episodes of 20 s from two 480x640 AV1 cameras, from a cold cache. Linux only.

SOURCE is a LeRobot v2.1 dataset with one such camera: see long_dataset.py. Memory is the peak of what is not mapped
from a file.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
from commands import output_of, time_steps
from long_dataset import CAMERAS, N_ROWS, convert_for_lerobot, write_episodes

PROJECT = Path(__file__).resolve().parents[2]
N_EPISODES, N_ADDED, N_DECODED = 50, 20, 6
WORKS = ["decoding", "job", "baseline", "lerobot", "tenfold"]
# The batch and the steps that LeRobot defaults to.
LEROBOT_BATCH, LEROBOT_STEPS = 8, 100_000
CACHING = """if True:
    import sys, time, pathlib
    from vqtrain import TrainConfig
    from vqtrain.cli.main import keep_freed_memory
    from vqtrain.data.assembly import Findings, Request, survey_dataset
    keep_freed_memory()
    config = TrainConfig.load(dataset={"root": sys.argv[1]})
    request = Request(config.dataset, config.policy, {})
    frames, began = survey_dataset(request, Findings()).frames, time.monotonic()
    frames.open(request.threads, Findings())
    print(time.monotonic() - began)
"""


def logged(run: Path) -> list[dict]:
    text = (run / "metrics.jsonl").read_text() if (run / "metrics.jsonl").exists() else ""
    lines = map(json.loads, text.split("\n")[:-1])
    return [line for line in lines if line["phase"] == "transformer" and "loss" in line]


def train(title: str, run: Path, flags: list[str], code: Path = PROJECT, n_updates: int | None = None) -> None:
    """With `n_updates`, it is ended after so many of phase 2, and the rest is extrapolated from the latest."""
    command = [sys.executable, "-m", "vqtrain", *flags, f"--output_dir={run}", "--policy.device=cpu"]
    began, first, peak, lines = time.monotonic(), 0.0, 0, []
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(code / "src")}, stdout=sys.stderr) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, 1024 * int(found[1]))
            first = first or ((time.monotonic() - began) if (lines := logged(run)) else 0)
            if n_updates and (lines := logged(run)) and lines[-1]["step"] - lines[0]["step"] >= n_updates:
                process.kill()
            time.sleep(0.25)
    whole = f"{(seconds := time.monotonic() - began):,.0f}"
    if n_updates and process.returncode < 0:
        n_left = json.loads((run / "train_config.json").read_text())["steps"] - lines[-1]["step"]
        whole = f"{seconds + n_left * lines[-1]['step_seconds']:,.0f}, extrapolated"
    elif process.returncode:
        sys.exit(f"{' '.join(command)} failed.")
    print(f"| {title} | {first:,.0f} | {whole} | {peak / 1e9:.2f} |", flush=True)


def decoding(root: Path) -> None:
    """Of every frame, as a few episodes are too short to be thinned."""

    def decode(path: Path) -> int:
        with av.open(path) as container:
            container.streams.video[0].codec_context.thread_count = 1
            return sum(1 for _ in container.decode(video=0))

    began = time.monotonic()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        alone = sum(pool.map(decode, root.rglob("*.mp4"))) / (time.monotonic() - began)
    cached = (
        N_DECODED * N_ROWS * len(CAMERAS) / float(output_of([sys.executable, "-c", CACHING, str(root)]).split()[-1])
    )
    print(f"Frames a second: {alone:,.0f} decoded alone, and {cached:,.0f} cached ({cached / alone:.0%}).", flush=True)


def lerobot(programs: Path, source: Path, folder: Path) -> None:
    root = folder / "for_lerobot"
    write_episodes(source, root, range(2))
    convert_for_lerobot(root, programs / "python")
    for policy, cameras in (("act", CAMERAS), ("vqbet", CAMERAS[:1])):
        command = [str(programs / "lerobot-train"), f"--policy.type={policy}", "--dataset.repo_id=local/x"]
        features = {key: {"type": "VISUAL", "shape": [3, 480, 640]} for key in cameras}
        features["observation.state"] = {"type": "STATE", "shape": [6]}
        command += [f"--dataset.root={root}", f"--policy.input_features={json.dumps(features)}", "--log_freq=1"]
        command += ["--policy.device=cpu", "--policy.push_to_hub=false", "--policy.pretrained_backbone_weights=null"]
        command += [f"--batch_size={LEROBOT_BATCH}", "--save_checkpoint=false", f"--output_dir={folder / policy}"]
        command += ["--policy.n_vqvae_training_steps=1"] * (policy == "vqbet")
        step = time_steps(command, n_lines=5).step_seconds(skip=2, log_freq=1)
        n_steps = LEROBOT_STEPS - 20_000 * (policy == "vqbet")  # Its phase 1 is counted as free.
        print(f"| LeRobot's {policy}, {step:.1f} s a step | | {n_steps * step:,.0f}, extrapolated | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--baseline", default="4f917c0", help="the commit to compare with")
    parser.add_argument("--baseline_updates", type=int, help="end it after so many, and extrapolate")
    parser.add_argument("--lerobot", type=Path, default=PROJECT / ".venv-lerobot/bin", help="holds lerobot-train")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def data(title: str, episodes: range) -> Path:
            write_episodes(options.source, folder / title, episodes)
            return folder / title

        def start(work: str) -> bool:
            os.environ["VQTRAIN_CACHE"] = str(folder / f"cache of {work}")
            return work in options.only

        if start("decoding"):
            decoding(data("few", range(N_DECODED)))
        print("| Run | To the transformer's first update, s | Whole job, s | Memory, GB |\n|---|---|---|---|")
        first = data("first", range(N_EPISODES))
        if start("job"):
            train("the defaults", folder / "run", [f"--dataset.root={first}"])
            both = f"--dataset.root=[{first},{data('added', range(N_EPISODES, N_EPISODES + N_ADDED))}]"
            train(f"a fine-tune that adds {N_ADDED}", folder / "tuned", [both, f"--policy.path={folder / 'run'}"])
        if start("baseline"):
            archive = subprocess.run(["git", "archive", options.baseline], cwd=PROJECT, capture_output=True, check=True)
            subprocess.run(["tar", "-x", "--one-top-level=code"], cwd=folder, input=archive.stdout, check=True)
            flags = [f"--dataset.root={first}"]
            train(options.baseline, folder / "baseline", flags, folder / "code", options.baseline_updates)
        if start("lerobot"):
            lerobot(options.lerobot, options.source, folder)
        if start("tenfold"):
            # A run's memory is at its peak once the images of two rounds are encoded.
            flags = [f"--dataset.root={data('many', range(10 * N_EPISODES))}"]
            train("ten times the episodes", folder / "many_run", flags, n_updates=700)


if __name__ == "__main__":
    main()
