"""What the bags of a dataset hold, topic by topic."""

from collections import Counter

import numpy as np

from vqtrain.config.features import Topic
from vqtrain.data.findings import Findings
from vqtrain.data.readers.bags.scanning import Scan, ScannedTopic, Times
from vqtrain.errors import UsageError, did_you_mean
from vqtrain.runtime.ros import messages

# Stamps that are further than this from the messages' arrival come from another clock.
_LONGEST_AGE = 2.0
_CLOCK_TOLERANCE = 0.05


def rate_of(all_times: list[Times]) -> float:
    periods = [np.ptp(times) / (len(times) - 1) for times in all_times if len(times) > 1]
    return float(1 / max(np.median(periods), 1e-6)) if periods else 0.0


class Overview:
    def __init__(self, name: str, scans: list[Scan]) -> None:
        self.name = name
        self.topics: dict[str, list[ScannedTopic]] = {}
        for topic in sorted({topic for scan in scans for topic in scan.topics}):
            self.topics[topic] = [scan.topics[topic] for scan in scans if topic in scan.topics]
        self.types = {topic: found[0].type for topic, found in self.topics.items()}
        self.common = [topic for topic, found in self.topics.items() if 2 * len(found) > len(scans)]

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
            return Topic(topic, kind, "", [], round(rate_of([t.times for t in found]), 2), age and round(age, 4))
        if not field and found[0].usual_field is None:
            raise UsageError(
                f"{topic} has messages of type {kind}. Name a numeric field, as in {topic}.FIELD.SUBFIELD."
            )
        field = field or found[0].usual_field or ""
        series = [one for scanned in found for one in scanned.series.get(field, [])]
        if not series:
            fault = next((t.faults[field] for t in found if field in t.faults), "it holds no numbers")
            raise UsageError(f"Cannot use {given} for --dataset.{flag}: {fault}.")
        # The longest lists first, so that a gripper which publishes alone comes after its arm.
        ordered = [name for one in sorted(series, key=lambda one: -len(one.names)) for name in one.names]
        n_bags = Counter(name for t in found for name in {n for one in t.series.get(field, []) for n in one.names})
        names = [name for name in dict.fromkeys(ordered) if 2 * n_bags[name] > len(found)]
        rate = min((rate_of([one.times for one in series if name in one.names]) for name in names), default=0)
        lead = round(float(np.median([t.lead for t in found])), 4)
        return Topic(topic, kind, field, names, round(rate, 2), age and round(age, 4), found[0].frame, lead)

    def report(self, used: dict[str, Topic], findings: Findings) -> None:
        for topic, found in self.topics.items():
            gap = max(np.diff(one.times).max(initial=0) for one in found)
            keys = [key for key, source in used.items() if source.topic == topic]
            rate = rate_of([one.times for one in found])
            role = f"used as {' and '.join(keys)}" if keys else "not used"
            findings.note(f"{topic} ({found[0].type.split('/')[-1]}): {rate:.3g} Hz, longest gap {gap:.2f} s; {role}.")
            # A trajectory's zero stamp means "begin at once".
            if keys and found[0].type != messages.TRAJECTORY and (fault := self.stamp_fault(topic)):
                findings.warn(
                    f"The header stamps of {topic} are {fault}. Training goes by each message's arrival, so it is not "
                    "affected. On the robot, vqtrain cannot tell when this topic is late."
                )
