"""Each timestep's waypoint, as a target. `policy/waypoints.py` says what waypoints are for."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.learning import settings
from vqtrain.learning.grasps import grasps_and_releases
from vqtrain.learning.reversals import reversals
from vqtrain.learning.setup import Setup


def waypoint_targets(setup: Setup) -> NDArray[np.float32]:
    """The states (timesteps, 1, S) with the arm at its next waypoint. NaN where a correction ends before one."""
    dataset = setup.dataset
    timesteps = np.arange(len(dataset.actions))
    first, last = dataset.stretch_bounds(timesteps)
    events = grasps_and_releases(dataset, setup.features.grippers)
    # The way down and the way back up look alike, so only a policy with a memory can steer to a reversal.
    if setup.policy.memory_steps:
        events = np.union1d(events, reversals(dataset, list(setup.features.waypoint_joints.values()), events))
    events = np.union1d(events, last)
    earliest = np.maximum(timesteps - round(settings.WAYPOINT_GRACE * setup.policy.action_chunk_size), first)
    reached = events[np.searchsorted(events, earliest)]
    # A demonstration's last pose is its last waypoint. The end of any other stretch is not a waypoint.
    task_ends = [span[-1] for episode, span in dataset.episodes.items() if dataset.is_whole(episode)]
    is_known = (reached < last) | np.isin(last, task_ends)

    state = dataset.state[reached]
    for action, column in setup.features.waypoint_joints.items():
        # The command and not the reading, since closing on an object pulls a compliant arm aside.
        joint = dataset.space.joints[action]
        state[:, column] = joint.target_readings(dataset.actions[reached, action], state[:, column])
    return np.where(is_known[:, None], state, np.float32("nan"))[:, None]
