"""The columns of a recording. docs/reference/recordings.md describes them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from vqtrain.config.features import Features
from vqtrain.runtime.spec import ASSUMED_FPS
from vqtrain.video_writer import even_size

GUARDS = ("range", "blend", "rounding", "speed", "hold")
TIME = "record.time"
IS_OBSERVED = "record.is_observed"
HAS_IMAGES = "record.has_images"
IS_NEW_PLAN = "plan.is_new"
CHUNK = "plan.chunk"
CHUNK_STEP = "plan.step"
CODES = "plan.codes"
PROBABILITIES = "plan.probabilities"
KEYPOINTS = "plan.keypoints"
PROGRESS = "status.progress"
NOVELTY = "status.novelty"
IS_FINISHED = "status.is_finished"
IS_LOST = "status.is_lost"
REASON = "status.reason"
INTERVENTION = "intervention"

Row = dict[str, Any]
"""One control step's values, by column."""


def guard_column(guard: str) -> str:
    return f"guard.{guard}"


def policy_digest(weights: dict[str, Any]) -> str:
    """The same for a checkpoint and for its export, which leaves out what only training needs."""
    digest = xxh3_64()
    for name in sorted(name for name in weights if name.startswith("transformer.")):
        digest.update(weights[name].numpy(force=True).tobytes())
    return digest.hexdigest()


class Column(NamedTuple):
    dtype: str
    width: int = 1
    names: list[str] | None = None


@dataclass(frozen=True)
class Layout:
    features: Features
    chunk_size: int
    code_shape: tuple[int, int]  # codebooks, and codes in each
    n_keypoints: int  # of each camera

    @property
    def fps(self) -> float:
        fps = float(self.features.fps or ASSUMED_FPS)
        return int(fps) if fps.is_integer() else fps

    @property
    def columns(self) -> dict[str, Column]:
        """Tables such as a chunk are stored flat, row after row."""
        features = self.features
        names = features.action_names
        columns = {v.key: Column("float32", v.width, v.names) for v in features.states + features.actions}
        columns |= {guard_column(guard): Column("float32", len(names), names) for guard in GUARDS}
        columns |= dict.fromkeys(
            (INTERVENTION, IS_OBSERVED, HAS_IMAGES, IS_NEW_PLAN, IS_FINISHED, IS_LOST), Column("bool")
        )
        columns |= {
            TIME: Column("float64"),
            CHUNK: Column("float32", self.chunk_size * len(names)),
            CHUNK_STEP: Column("int64"),
            CODES: Column("int64", self.code_shape[0]),
            PROBABILITIES: Column("float32", int(np.prod(self.code_shape))),
            PROGRESS: Column("float32"),
            NOVELTY: Column("float32"),
            REASON: Column("string"),
            "timestamp": Column("float32"),
        }
        if self.n_keypoints:
            columns[KEYPOINTS] = Column("float32", 2 * self.n_keypoints * len(features.cameras))
        return columns | dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), Column("int64"))

    def declared(self) -> dict[str, Any]:
        """The `features` of info.json."""
        declared: dict[str, Any] = {
            key: {"dtype": column.dtype, "shape": [column.width], "names": column.names}
            for key, column in self.columns.items()
        }
        for camera in self.features.cameras:
            if camera.depth_range:
                kind = {"dtype": "image", "shape": [*camera.recorded, 1], "info": {"is_depth_map": True}}
            else:
                height, width = even_size(*camera.recorded)
                info = {"height": height, "width": width, "channels": 3, "codec": "h264", "pix_fmt": "yuv420p"}
                details = {f"video.{name}": value for name, value in (info | {"fps": self.fps}).items()}
                kind = {"dtype": "video", "shape": [height, width, 3], "info": details}
            declared[camera.key] = kind | {"names": ["height", "width", "channels"]}
        return declared

    def about_the_policy(self) -> dict[str, Any]:
        """What a viewer needs beyond the columns."""
        features = self.features
        followed = {
            features.action_names[action]: features.state_names[column]
            for action, column in features.space.drives.items()
        }
        return {
            "states": [vector.key for vector in features.states],
            "actions": [vector.key for vector in features.actions],
            "cameras": [camera.key for camera in features.cameras],
            "measured_by": followed,
        }
