"""Classifies actions as positions, velocities or switches, and finds the state column that each one drives."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.action_space.columns import Signals
from vqtrain.runtime.action_space import JOINT_CLASSES, Joint, Position, Switch, Velocity

_VELOCITY = r"q?vel|velocity|velocities|speed|deltas?|twist|d[xyz]"
# Columns that record commands or forces, not where the robot is.
_NO_POSE = _VELOCITY + r"|actions?|prev|previous|last|command|cmd|target|effort|torque|current"
_TIMESTEPS_COMPARED = 20_000
_LONGEST_DELAY = 5
# A position is this much closer to its state column than to its own median.
_LARGEST_GAP = 0.7
# Two joints can move alike, so the action's counterpart (see `_counterpart`) may be this much further away.
_ALLOWANCE = 3
# Minimum correlation of a velocity with a column's movement: for the action's counterpart, and for any other column.
_COUNTERPART_CORRELATION = 0.5
_OTHER_CORRELATION = 0.75
_UNIT_FACTORS = (1.0, np.pi / 180, 180 / np.pi, 1e-3, 1e3)


def _correlations(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    first = (first - first.mean(axis=0)) / (first.std(axis=0) + 1e-30)
    second = (second - second.mean(axis=0)) / (second.std(axis=0) + 1e-30)
    return np.asarray(first.T @ second / len(first))


class JointFinder:
    def __init__(self, actions: Signals, state: Signals) -> None:
        self.actions = actions
        self.state = state
        self.joints = dict[int, Joint]()
        self.n_delays = max(
            n for n in range(_LONGEST_DELAY + 1) if not n or len(actions.timesteps_with(n)) > len(actions.values) / 2
        )
        timesteps = actions.timesteps_with(self.n_delays)
        self.timesteps = timesteps[:: len(timesteps) // _TIMESTEPS_COMPARED + 1]
        self.commands = actions.values[self.timesteps]
        self.readings = state.values[self.timesteps]
        self.poses = [column for column in range(len(state.names)) if not state.is_named(column, _NO_POSE)]
        # By delay: how each action correlates with each state column's step (delays, A, S).
        self.follows = np.array([_correlations(self.commands, self._moves(n)) for n in range(self.n_delays)])

    def _moves(self, delay: int) -> NDArray[np.float64]:
        return np.asarray(self.state.values[self.timesteps + delay + 1] - self.state.values[self.timesteps + delay])

    def _same_name(self, action: int) -> int | None:
        name = self.actions.names[action]
        return self.state.names.index(name) if name in self.state.names else None

    def _counterpart(self, action: int) -> int:
        """The state column with the same name, or else with the same index, which may be out of range."""
        column = self._same_name(action)
        return action if column is None else column

    def _may_be(self, kind: str) -> list[int]:
        def allows(action: int) -> bool:
            if (given := self.actions.forced.get(action)) in ("position", "velocity", "switch", "plain"):
                return given == kind
            levels = self.actions.levels(action)
            if kind == "velocity":  # A key or a gamepad gives few values too, with 0 between the two directions.
                return not levels or (0 in levels and levels[0] < 0 < levels[-1])
            return not levels and not self.actions.is_named(action, _VELOCITY)

        return [action for action in range(len(self.actions.names)) if action not in self.joints and allows(action)]

    def _undriven(self) -> list[int]:
        return [column for column in self.poses if all(joint.state != column for joint in self.joints.values())]

    def find(self) -> list[Joint]:
        if self.n_delays and self.poses:
            self._pair_positions()
            self._pair_velocities(is_counterpart=True)
            self._pair_recalibrated()
            self._pair_velocities(is_counterpart=False)
            self._pair_idle()
        return [self.joints.get(action) or self._unpaired(action) for action in range(len(self.actions.names))]

    def _pair_positions(self) -> None:
        for action in self._may_be("position"):
            values = self.commands[:, action]
            counterpart = self._counterpart(action)
            gaps = np.abs(self.readings - values[:, None]).mean(axis=0)
            gaps[gaps >= _LARGEST_GAP * np.abs(values - np.median(values)).mean()] = np.inf
            gaps[counterpart : counterpart + 1] /= _ALLOWANCE
            column = counterpart if self._same_name(action) is not None else min(self.poses, key=gaps.__getitem__)
            if np.isfinite(gaps[column]):
                self.joints[action] = self._position(action, column, is_alike=True)
        # A column that stores the previous action looks like a joint. But then the action also moves other columns.
        unnamed = [a for a in self.joints if self._same_name(a) is None and a not in self.actions.forced]
        moves_others = self.follows.max(axis=0)[unnamed][:, self._undriven()].max(axis=1, initial=0) > 0.9
        if 2 * moves_others.sum() > len(unnamed):
            self.poses = self._undriven()
            self.joints = {action: joint for action, joint in self.joints.items() if action not in unnamed}

    def _fit(self, action: int, column: int) -> tuple[float, float, float, float]:
        """The correlation, scale, offset and scatter of the action against the reading, at the joint's delay."""
        values = self.commands[:, action]
        later = self.state.values[self.timesteps[:, None] + np.arange(self.n_delays + 1), column]
        correlations = _correlations(values[:, None], later)[0]
        delay = int(np.abs(correlations).argmax())
        reading = later[:, delay]
        correlation = float(correlations[delay])
        ratio = float((values.std() + 1e-30) / (reading.std() + 1e-30))
        factor = min(_UNIT_FACTORS, key=lambda usual: float(abs(np.log(ratio / usual))))
        scale = np.sign(correlation) * (factor if 0.7 < ratio / factor < 1.4 else ratio)
        offset = np.median(values - scale * reading)
        return abs(correlation), float(scale), float(offset), float(np.abs(values - scale * reading - offset).mean())

    def _position(self, action: int, column: int, is_alike: bool) -> Joint:
        values = self.commands[:, action]
        (_, scale, offset, scatter) = self._fit(action, column)
        if is_alike and scale != 1:  # For example, a gripper that an object holds open.
            scale = 1.0
            offset = 0.0
        if abs(offset) < max(0.03 * np.ptp(values), 3 * scatter if is_alike else 0):
            offset = 0.0
        gap = values - scale * self.readings[:, column] - offset
        gap -= gap.mean()
        slope = float(scale * gap @ self._moves(0)[:, column] / (gap @ gap + 1e-30))
        # An action that equals the state was copied from it, and says nothing about the lag.
        return Position(state=column, gain=float(min(slope, 1)) if slope > 0.02 else 1.0, scale=scale, offset=offset)

    def _pair_velocities(self, is_counterpart: bool) -> None:
        strengths = np.abs(self.follows).max(axis=0)
        pairs = [
            (a, s)
            for a in self._may_be("velocity")
            for s in self.poses
            if (s == self._counterpart(a)) == is_counterpart
        ]
        for action, column in sorted(pairs, key=lambda pair: -strengths[pair]):
            is_strong = strengths[action, column] > (_COUNTERPART_CORRELATION if is_counterpart else _OTHER_CORRELATION)
            is_pose = is_counterpart and action not in self.actions.forced and self._is_a_target(action, column)
            if is_strong and not is_pose and action not in self.joints and column in self._undriven():
                values = self.commands[:, action]
                moves = self._moves(np.abs(self.follows[:, action, column]).argmax())
                gain = np.cov(values, moves[:, column], bias=True)[0, 1] / values.var()
                self.joints[action] = Velocity(state=column, gain=float(gain), levels=self.actions.levels(action))

    def _is_a_target(self, action: int, column: int) -> bool:
        """Whether an action that correlates with its joint's movement is still a position."""
        # A joint that moves steadily away from home speeds up as it goes.
        if self._fit(action, column)[0] > 0.97:
            return True
        # An idle joint follows the hand's tremor. Its gap to the target then explains its movement much better.
        gaps = self.commands[:, [action]] - self.readings[:, [column]]
        by_gap = max(_correlations(gaps, self._moves(n)[:, [column]]).item() for n in range(self.n_delays))
        by_action = np.abs(self.follows[:, action, column]).max()
        return bool(by_gap > 0 and 1 - by_gap**2 + 0.05 < (1 - by_action**2) / 2)

    def _pair_recalibrated(self) -> None:
        """Joints that follow their actions with another offset, sign or unit."""
        for action in self._may_be("position"):
            min_correlation = 0.97 if self._same_name(action) is None else 0.9
            column = self._counterpart(action)
            if column in self._undriven() and self._fit(action, column)[0] > min_correlation:
                self.joints[action] = self._position(action, column, is_alike=False)

    def _pair_idle(self) -> None:
        """Pair a joint that barely moves, and so shows no correlation, if it stays near its target like the others."""
        moving = [
            a for a, joint in self.joints.items() if joint.kind == "position" and joint.state == self._counterpart(a)
        ]
        if not moving:
            return
        near = 0.1 * np.median(np.ptp(self.commands[:, moving], axis=0))
        for action in self._may_be("position"):
            column = self._counterpart(action)
            if column in self._undriven() and np.abs(self.commands[:, action] - self.readings[:, column]).max() < near:
                self.joints[action] = Position(state=column)

    def _unpaired(self, action: int) -> Joint:
        levels = self.actions.levels(action)
        given = self.actions.forced.get(action)
        values = self.actions.values[:, action]
        if given in ("position", "velocity", "plain"):
            return JOINT_CLASSES[given]()
        if self.actions.is_named(action, _VELOCITY) and not given and (not levels or 0 in levels):
            return Velocity(levels=levels)
        if levels:
            return Switch(levels=levels)
        timesteps = self.actions.timesteps_with(1)
        span = np.ptp(values)
        is_smooth = (
            len(timesteps) and span and np.quantile(np.abs(values[timesteps + 1] - values[timesteps]), 0.99) < span / 4
        )
        # A velocity returns to zero whenever the robot rests.
        rests_at_zero = values.min() < 0 < values.max() and np.mean(np.abs(values) < 0.02 * span) > 0.25
        among_velocities = any(joint.kind == "velocity" for joint in self.joints.values())
        is_position = self.actions.is_named(action, "q?pos|position") or not (rests_at_zero or among_velocities)
        # A target that jumps is still a position if its name says so, and it needs a speed limit.
        is_named = self.actions.is_named(action, "q?pos|position") and not among_velocities
        return Position() if given or is_named or (is_smooth and is_position) else Joint()
