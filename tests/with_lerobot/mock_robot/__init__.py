"""A LeRobot robot in place of an SO-101. Each joint closes 40% of its gap per control step, and the port is a log file.

Its cameras show a block, whose place is the goal, and a dot for the hand.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from lerobot.cameras import CameraConfig
from lerobot.robots import Robot, RobotConfig
from lerobot.teleoperators import Teleoperator, TeleoperatorConfig

from support.so101 import GOAL, HOME, JOINTS, LAG, view


@RobotConfig.register_subclass("mock")
@dataclass
class MockConfig(RobotConfig):
    port: str = "actions.jsonl"
    cameras: dict[str, CameraConfig] = field(default_factory=dict)
    max_relative_target: float | None = None


class Mock(Robot):
    config_class, name, is_connected, is_calibrated = MockConfig, "mock", True, True
    connect = disconnect = calibrate = configure = lambda self, *arguments, **options: None
    action_features = dict.fromkeys(JOINTS, float)
    supports_position_hold = True

    def __init__(self, config):
        self.config, self.cameras, self.robot_type, self.id, self.state = config, {}, "mock", "mock", HOME

    @property
    def observation_features(self):
        return self.action_features | {name: (c.height, c.width, 3) for name, c in self.config.cameras.items()}

    def get_observation(self):
        frames = dict.fromkeys(self.config.cameras, view(self.state, GOAL))
        return dict(zip(JOINTS, self.state.tolist(), strict=True)) | frames

    def send_action(self, action):
        targets, limit = np.array([action[name] for name in JOINTS]), self.config.max_relative_target or np.inf
        self.state = self.state + LAG * (targets - self.state).clip(-limit, limit)
        with Path(self.config.port).open("a") as log:
            log.write(json.dumps(targets.tolist()) + "\n")
        return action


@TeleoperatorConfig.register_subclass("mock_leader")
@dataclass
class MockLeaderConfig(TeleoperatorConfig):
    port: str = "actions.jsonl"


class MockLeader(Teleoperator):
    """A person who leads the arm from its last target towards the block."""

    config_class, name, is_connected, is_calibrated = MockLeaderConfig, "mock_leader", True, True
    connect = disconnect = calibrate = configure = send_feedback = lambda self, *arguments, **options: None
    action_features, feedback_features = dict.fromkeys(JOINTS, float), {}

    def __init__(self, config):
        self.config, self.id = config, "mock_leader"

    def get_action(self):
        last = np.array(json.loads(Path(self.config.port).read_text().splitlines()[-1]))
        end = HOME + np.array([GOAL, 100, -70, -30, GOAL / 2, 30])
        return dict(zip(JOINTS, (last + 0.04 * (end - last)).tolist(), strict=True))
