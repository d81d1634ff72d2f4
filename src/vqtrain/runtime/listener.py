"""What a `Runner` tells a recorder. Actions are in the `ActionSpace`'s encoding, and no array changes afterwards."""

from typing import NamedTuple, Protocol

from .guards import Actions
from .inputs import Inputs
from .prediction import Prediction
from .status import Status


class GuardedPlan(NamedTuple):
    prediction: Prediction
    first_step: int  # the control step of the first of `actions`
    n_past: int  # how many of the prediction's actions were already in the past then
    actions: Actions  # (B, n, A), after all guards
    changes: dict[str, Actions]  # what each guard added
    statuses: list[Status]


class Listener(Protocol):
    def observed(self, inputs: Inputs) -> None:
        """The raw inputs of the next action that is sent. The caller may reuse their arrays."""

    def planned(self, plan: GuardedPlan) -> None: ...

    def sent(self, first_step: int, actions: Actions) -> None:
        """Actions (B, n, A) that the robot has been given."""

    def was_put_back(self, robot: int) -> None:
        """Somebody has moved this robot to a start pose."""

    def reset(self) -> None: ...
