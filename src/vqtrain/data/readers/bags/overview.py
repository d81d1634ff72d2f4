"""What the bags of a dataset hold, topic by topic."""

from collections import Counter

import numpy as np

from vqtrain.config.features import Topic
from vqtrain.data.findings import Findings
from vqtrain.data.readers.bags.scanning import Scan, ScannedTopic, Series, Times
from vqtrain.errors import UsageError, did_you_mean
from vqtrain.runtime.ros import messages

# Stamps that are further than this from the messages' arrival come from another clock.
_LONGEST_AGE = 2.0
_CLOCK_TOLERANCE = 0.05


def rate_of(all_times: list[Times]) -> float:
    periods = [np.ptp(times) / (len(times) - 1) for times in all_times if len(times) > 1]
    return float(1 / max(np.median(periods), 1e-6)) if periods else 0.0


def _names_with_values(series: list[Series]) -> set[str]:
    """A passive joint may always read NaN."""
    return {n for one in series for n, values in zip(one.names, one.values.T, strict=True) if np.isfinite(values).any()}


class Overview:
    def __init__(self, name: str, scans: list[Scan], excluded_joints: list[str], findings: Findings) -> None:
        self.name = name
        self._excluded = excluded_joints
        self._findings = findings
        self.topics: dict[str, list[ScannedTopic]] = {}
        for topic in sorted({topic for scan in scans for topic in scan.topics}):
            self.topics[topic] = [scan.topics[topic] for scan in scans if topic in scan.topics]
        self.types = {topic: found[0].type for topic, found in self.topics.items()}
        self.common = [topic for topic, found in self.topics.items() if 2 * len(found) > len(scans)]
        all_series = [one for found in self.topics.values() for t in found for of in t.series.values() for one in of]
        known = {name for one in all_series for name in one.names}
        if unknown := [name for name in excluded_joints if name not in known]:
            raise UsageError(f"{name} has no joint {unknown[0]} to exclude.{did_you_mean(unknown[0], known)}")

    def rate(self, topic: str) -> float:
        return rate_of([found.times for found in self.topics[topic]])

    def warn(self, text: str) -> None:
        self._findings.warn(text)

    def _usual_age(self, topic: str) -> float | None:
        return float(np.median(ages)) if (ages := [t.age for t in self.topics[topic] if t.age is not None]) else None

    def stamp_fault(self, topic: str) -> str | None:
        if any(found.has_zero_stamps for found in self.topics[topic]):
            return "zero"
        ages = [found.age for found in self.topics[topic] if found.age is not None]
        if others := [age for age in ages if not -_CLOCK_TOLERANCE < age < _LONGEST_AGE]:
            return f"on another clock, {np.median(others):,.2f} s from the bag's"
        return None

    def source(self, given: str, flag: str = "state_keys") -> Topic:
        """`given` is a topic, followed by any path to a field, as in /gripper/status.position."""
        topic, _, field = given.partition(".")
        if topic not in self.topics:
            raise UsageError(
                f"{self.name} has no topic '{topic}' for --dataset.{flag}.{did_you_mean(topic, self.topics)} "
                f"It has: {', '.join(self.topics)}."
            )
        found = self.topics[topic]
        kind = self.types[topic]
        age = None if self.stamp_fault(topic) else self._usual_age(topic)
        if (kind in messages.IMAGES) != (flag == "camera_keys"):
            raise UsageError(f"{topic} has messages of type {kind}, which do not fit --dataset.{flag}.")
        if kind in messages.IMAGES:
            return Topic(topic, kind, "", [], round(self.rate(topic), 2), age and round(age, 4))
        if not field and kind not in messages.USUAL_FIELDS:
            raise UsageError(
                f"{topic} has messages of type {kind}. Name a numeric field, as in {topic}.FIELD.SUBFIELD."
            )
        fields = [field] if field else messages.USUAL_FIELDS[kind]
        field = next((name for name in fields if any(name in scanned.series for scanned in found)), fields[0])
        series = [one for scanned in found for one in scanned.series.get(field, [])]
        if not series:
            fault = next((t.faults[field] for t in found if field in t.faults), "it holds no numbers")
            raise UsageError(f"Cannot use {given} for --dataset.{flag}: {fault}.")
        # The longest lists first, so that a gripper which publishes alone comes after its arm.
        ordered = [name for one in sorted(series, key=lambda one: -len(one.names)) for name in one.names]
        n_bags = Counter(name for scanned in found for name in _names_with_values(scanned.series.get(field, [])))
        names = [name for name in dict.fromkeys(ordered) if 2 * n_bags[name] > len(found)]
        if left_out := [name for name in dict.fromkeys(ordered) if name not in names + self._excluded]:
            self._findings.warn(f"{topic} has no values for {', '.join(left_out)} in most bags, so those are left out.")
        if not (names := [name for name in names if name not in self._excluded]):
            raise UsageError(f"Nothing of {given} is left to use. Leave it out of --dataset.{flag}.")
        rate = min((rate_of([one.times for one in series if name in one.names]) for name in names), default=0)
        lead = round(float(np.median([t.lead for t in found])), 4)
        return Topic(topic, kind, field, names, round(rate, 2), age and round(age, 4), found[0].frame, lead)

    def report(self, used: dict[str, Topic]) -> None:
        findings = self._findings
        for topic, found in self.topics.items():
            gap = max(np.diff(one.times).max(initial=0) for one in found)
            keys = [key for key, source in used.items() if source.topic == topic]
            rate = self.rate(topic)
            role = f"used as {' and '.join(keys)}" if keys else "not used"
            findings.note(f"{topic} ({found[0].type.split('/')[-1]}): {rate:.3g} Hz, longest gap {gap:.2f} s; {role}.")
            # A trajectory's zero stamp means "begin at once".
            if keys and found[0].type != messages.TRAJECTORY and (fault := self.stamp_fault(topic)):
                findings.warn(
                    f"The header stamps of {topic} are {fault}. Training uses each message's arrival time, so it is "
                    "not affected. On the robot, vqtrain cannot tell when this topic is late."
                )
