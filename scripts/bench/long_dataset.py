"""A dataset of long episodes on two cameras, cut from a real one's packets and rows, so that nothing is encoded again.

The source is LeRobot v2.1 with one camera and a key frame at every second frame. Its episodes are joined in a ring,
and each new episode and camera starts at another place on it.
"""

import json
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CAMERAS, N_ROWS, FPS = ("observation.images.front", "observation.images.wrist"), 600, 30
VECTORS = ["observation.state", "action"]


def write_episodes(source: Path, root: Path, episodes: range) -> None:
    packets, rows, videos = [], [], sorted(source.glob("videos/*/*/*.mp4"))
    for video, file in zip(videos, sorted(source.glob("data/*/*.parquet")), strict=True):
        with av.open(video) as container:
            own = [bytes(packet) for packet in container.demux(video=0) if packet.size]
        n_rows = min(len(own), len(table := pq.read_table(file, columns=VECTORS))) // 2 * 2
        packets, rows = packets + own[:n_rows], [*rows, table[:n_rows]]
    ring, ticks = pa.concat_tables(rows), np.arange(N_ROWS)
    # An odd number of fours apart, so that no two videos begin alike before the ring is used up.
    starts = [4 * 251 * episode % (len(packets) // 4 * 4) for episode in episodes]
    for folder in ("meta", "data/chunk-000", *(f"videos/chunk-000/{camera}" for camera in CAMERAS)):
        (root / folder).mkdir(parents=True)
    for index, start in enumerate(starts):
        table = ring.take((start + ticks) % len(ring))
        clocks = {"timestamp": (ticks / FPS).astype("f4"), "frame_index": ticks, "episode_index": 0 * ticks + index}
        for name, values in (clocks | {"index": index * N_ROWS + ticks, "task_index": 0 * ticks}).items():
            table = table.append_column(name, pa.array(values))
        pq.write_table(table.replace_schema_metadata(), root / f"data/chunk-000/episode_{index:06d}.parquet")
        for place, camera in enumerate(CAMERAS):
            own = [packets[n] for n in (start + 2 * place + ticks) % len(packets)]
            _write_video(root / f"videos/chunk-000/{camera}/episode_{index:06d}.mp4", own, like=videos[0])
    info = json.loads((source / "meta/info.json").read_text())
    [camera] = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    info["features"] |= dict.fromkeys(CAMERAS, info["features"].pop(camera))
    totals = {
        "total_episodes": len(starts),
        "total_frames": len(starts) * N_ROWS,
        "splits": {"train": f"0:{len(starts)}"},
    }
    (root / "meta/info.json").write_text(json.dumps(info | totals | {"fps": FPS}))


def _write_video(path: Path, packets: list[bytes], like: Path) -> None:
    with av.open(like) as template, av.open(path, "w") as video:
        stream = video.add_stream_from_template(template.streams.video[0], opaque=True)
        for number, content in enumerate(packets):
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, FPS), number % 2 == 0
            packet.pts = packet.dts = number
            packet.duration = 1
            video.mux(packet)


def convert_for_lerobot(root: Path, python: Path) -> None:
    """To v3.0, in place, by LeRobot's own converter."""
    tables = sorted(root.glob("data/*/*.parquet"))
    pixels = {name: [[[value]]] * 3 for name, value in {"min": 0.0, "max": 1.0, "mean": 0.5, "std": 0.25}.items()}
    lines: dict[str, list] = {"tasks": [{"task_index": 0, "task": "bench"}], "episodes": [], "episodes_stats": []}
    for index, table in enumerate(map(pq.read_table, tables)):
        columns = {key: np.array(table[key].to_pylist()) for key in VECTORS}
        stats = {key: {n: getattr(values, n)(axis=0).tolist() for n in pixels} for key, values in columns.items()}
        stats = {key: own | {"count": [N_ROWS]} for key, own in (stats | dict.fromkeys(CAMERAS, pixels)).items()}
        lines["episodes"].append({"episode_index": index, "tasks": ["bench"], "length": N_ROWS})
        lines["episodes_stats"].append({"episode_index": index, "stats": stats})
    for name, own in lines.items():
        (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in own))
    converter = [python, "-m", "lerobot.scripts.convert_dataset_v21_to_v30", "--repo-id=local/x", f"--root={root}"]
    subprocess.run([*converter, "--push-to-hub=false"], check=True, stdout=sys.stderr)
