"""A dataset of long episodes on two cameras, cut from a real one's packets and rows, so that nothing is encoded again.

The source is LeRobot v2.1 with one camera and a key frame at every second frame. Its episodes are joined in a ring,
and each new episode and camera starts at another place on it.
"""

import json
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
    film = next(feature for feature in info["features"].values() if feature["dtype"] == "video")
    features = {key: info["features"][key] for key in VECTORS} | dict.fromkeys(CAMERAS, film)
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": "v2.1", "fps": FPS, "features": features}))


def _write_video(path: Path, packets: list[bytes], like: Path) -> None:
    with av.open(like) as template, av.open(path, "w") as video:
        stream = video.add_stream_from_template(template.streams.video[0], opaque=True)
        for number, content in enumerate(packets):
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, FPS), number % 2 == 0
            packet.pts = packet.dts = number
            packet.duration = 1
            video.mux(packet)
