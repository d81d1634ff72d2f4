"""The policy's memory: a summary of the states that the robot has passed through in this episode."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqtrain.policy.transformer import initialized_linear

N_STAGES = 32
_N_UNITS = 32
_N_RECALLED = 2
# The newest states are not recalled.
_N_RECENT = 4
# Scores start small, and must grow until they can select one state or stage out of many.
_SHARPNESS = 5.0
_MOVE_GAIN = 2.0


def stage_centres(device: torch.device) -> Tensor:
    """The progress at each stage, from 0 to 1."""
    return torch.linspace(0, 1, N_STAGES, device=device)


class Summary(NamedTuple):
    features: Tensor  # (B, width)
    motion: Tensor  # (B, motion_width)
    stage_logits: Tensor  # (B, H, N_STAGES): the stage of the task at each step of the history

    @property
    def progress(self) -> Tensor:
        """(B,): how far through the task the history says that the robot is, from 0 to 1."""
        return self.stage_logits[:, -1].softmax(dim=-1) @ stage_centres(self.stage_logits.device)


class HistoryEncoder(nn.Module):
    """An LSTM predicts the stage of the task, and attention on its outputs recalls earlier states exactly.

    The waypoint estimators get only those two. Given the LSTM's hidden state, they would extrapolate the recent motion
    and ignore the scene. The transformer does get the hidden state, which shows whether the arm is moving down or up.
    """

    def __init__(self, state_width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(2 * state_width, _N_UNITS, batch_first=True)
        # The units start with timescales from two steps to a whole history.
        input_gate, forget_gate, _, _ = self.lstm.get_parameter("bias_hh_l0").detach().chunk(4)
        input_gate.copy_(torch.linspace(0, -2, _N_UNITS))
        forget_gate.copy_(torch.linspace(0, 4, _N_UNITS))
        self.attention = initialized_linear(_N_UNITS, _N_RECALLED, bias=False)
        self.stages = initialized_linear(_N_UNITS, N_STAGES)
        self.width = N_STAGES + _N_RECALLED * state_width
        self.motion_width = _N_UNITS

    def forward(self, history: Tensor) -> Summary:
        """From scaled states (B, H, S), oldest first."""
        moves = F.pad(history[:, 1:] - history[:, :-1], (0, 0, 1, 0))
        outputs, _ = self.lstm(torch.cat([history, _MOVE_GAIN * moves], dim=-1))
        older = slice(max(1, history.shape[1] - _N_RECENT))
        weights = (_SHARPNESS * self.attention(outputs[:, older])).softmax(dim=1)
        recalled = (weights.mT @ history[:, older]).flatten(1)
        stage_logits = _SHARPNESS * self.stages(outputs)
        # For each stage, the probability that it is over. Detached, or the policy could encode anything in it.
        is_over = 1 - stage_logits[:, -1].detach().softmax(dim=-1).cumsum(dim=-1)
        return Summary(torch.cat([is_over, recalled], dim=-1), outputs[:, -1], stage_logits)
