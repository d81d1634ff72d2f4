"""VQ-BeT (Lee et al., 2024), put together from its parts.

By default it departs from the paper in these ways. `docs/concepts/default-policy.md` explains them.

- One codebook, and one token for the newest timestep (`tokens.py`). The `paper` recipe has two, and a window.
- Actions are predicted relative to the joints that they command (`normalization.py`).
- It first predicts the pose of the next grasp or release, and steers to that (`waypoints.py`).
- Where the task needs it, an LSTM summarizes the episode's earlier states (`history.py`).
- The offsets form a smooth curve that the codes largely share (`heads.py`).
- The camera encoder learns keypoints on a frozen backbone (`frozen.py`).

This module only predicts. The training losses are in `learning/losses.py` and `learning/loss_terms.py`.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from vqtrain.config.features import Features
from vqtrain.config.policy import PolicyConfig
from vqtrain.observation import Observation
from vqtrain.pixels import resize
from vqtrain.policy.encoder import Encoder
from vqtrain.policy.encoders import encoder_named
from vqtrain.policy.heads import Chooser, CodeHead, action_head_for, drawn_codes
from vqtrain.policy.history import HistoryEncoder, Summary
from vqtrain.policy.normalization import ActionTargets, StateInput
from vqtrain.policy.precision import in_float32
from vqtrain.policy.status_table import StatusTable
from vqtrain.policy.tokenizer import Tokenizer
from vqtrain.policy.tokens import LAYOUTS, TaskInput
from vqtrain.policy.transformer import Transformer
from vqtrain.policy.waypoints import Estimates, WaypointPredictor


class HeadOutputs(NamedTuple):
    logits: Tensor  # (B, Q, G, K)
    codes: Tensor  # (B, Q, G)
    chunks: Tensor  # (B, Q, C, A), scaled
    decoded: Tensor  # the same, without the offsets
    hidden: Tensor  # (B, Q, D): what the heads read


class ModelPlan(NamedTuple):
    """In the order of `runtime.prediction.Prediction`, which describes the fields."""

    chunk: Tensor
    progress: Tensor
    novelty: Tensor
    codes: Tensor
    probabilities: Tensor
    offsets: Tensor
    keypoints: Tensor


class VQBeT(nn.Module):
    def __init__(self, config: PolicyConfig, features: Features) -> None:
        super().__init__()
        self.config = config
        self.features = features
        action_width = len(features.action_names)
        self.targets = ActionTargets(config, features)
        self.tokenizer = Tokenizer(config, action_width)
        self.state = StateInput(config, features)
        n_tasks = len(features.tasks) if features.takes_task else 0
        encoders = [encoder_named(config.vision_backbone)(config, camera, n_tasks) for camera in features.cameras]
        self.cameras = nn.ModuleList(encoders)
        n_context = bool(config.memory_steps) + bool(features.grippers)
        self.tokens = LAYOUTS[config.token_layout](config, self.state.width, encoders, n_context)
        self.task = TaskInput(config, len(features.tasks), self.state.width) if features.takes_task else None
        self.transformer = Transformer(config)
        self.code_head = CodeHead(config)
        self.offset_head = action_head_for(config, action_width)
        self.history = HistoryEncoder(len(self.state.scaler.spread)) if config.memory_steps else None
        history_width = self.history.width if self.history else 0
        self.history_embedding = (
            nn.Linear(history_width + self.history.motion_width, config.gpt_input_dim) if self.history else None
        )
        self.waypoints: WaypointPredictor | None = None
        if features.grippers:
            self.waypoints = WaypointPredictor(
                features, self.state.width, encoders, config.gpt_input_dim, history_width
            )
        self.status_table: StatusTable | None = None
        # Only training fills this, so a robot needs no package that registered a term.
        self.loss_terms = nn.ModuleDict()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def device(self) -> torch.device:
        return self.tokens.query.device

    @property
    def encoders(self) -> list[Encoder]:
        return cast(list[Encoder], list(self.cameras))

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """Encodes each camera's uint8 images (B, F, H, W, 3), of any size. This part does not depend on the task."""
        return [
            encoder(resize(stack.flatten(0, 1), camera.resized).unflatten(0, stack.shape[:2]).to(self.device))
            for encoder, camera, stack in zip(self.cameras, self.features.cameras, images, strict=True)
        ]

    def camera_features(self, encoded: list[Tensor], task: Tensor | None) -> list[Tensor]:
        """Maps the results of `encode_images` to each camera's features (B, F, D)."""
        task = None if task is None else task.to(self.device)
        return [encoder.features(maps, task) for encoder, maps in zip(self.encoders, encoded, strict=True)]

    def _task_terms(self, task: Tensor | None) -> tuple[Tensor, Tensor]:
        """The vector that is added to the tokens, and the gains on the scaled state."""
        if self.task is None or task is None:
            return self.tokens.query.new_zeros(1, 1), self.tokens.query.new_ones(())
        terms: tuple[Tensor, Tensor] = self.task(task.to(self.device))
        return terms

    def summarize(self, history: Tensor | None) -> Summary | None:
        """None for a policy without a memory."""
        if self.history is None:
            return None
        assert history is not None
        summary: Summary = self.history(self.state.scaled(history.to(self.device)))
        return summary

    def estimate_waypoint(
        self,
        state: Tensor,
        cameras: list[Tensor],
        task: Tensor | None,
        past: Summary | None,
        noises: tuple[Tensor | float, Tensor | float] = (0, 0),
    ) -> Estimates:
        """In training, `noises` are added to the state that the fixed and the moving cameras' estimators read."""
        assert self.waypoints is not None
        vector, gains = self._task_terms(task)
        states = tuple(self.state(state + noise) * gains for noise in noises)
        estimates: Estimates = self.waypoints(
            self.waypoints.joints(self.state(state)), states, cameras, vector, [past.features] if past else []
        )
        return estimates

    def embed(
        self,
        state: Tensor,
        cameras: list[Tensor],
        task: Tensor | None,
        past: Summary | None = None,
        waypoint: Tensor | None = None,
    ) -> Tensor:
        """The state (B, N, S), each camera's features and any scaled waypoint (B, J), to tokens (B, T, D)."""
        vector, gains = self._task_terms(task)
        scaled = self.state(state)
        context = []
        if self.history_embedding and past:
            context.append(self.history_embedding(torch.cat([past.features, past.motion], dim=-1)))
        if self.waypoints and waypoint is not None:
            context.append(self.waypoints.embedded(waypoint, self.waypoints.joints(scaled)))
        tokens: Tensor = self.tokens(scaled * gains, cameras, context)
        return tokens + vector[:, None]

    def predict(self, tokens: Tensor, queries: Tensor, choose: Chooser) -> HeadOutputs:
        """Runs the transformer, and then the heads at the `queries` positions."""
        hidden = self.transformer(tokens, queries)
        with in_float32(hidden):
            logits, codes = self.code_head(hidden, choose)
            decoded = self.tokenizer.decode(codes).detach()
            return HeadOutputs(logits, codes, decoded + self.offset_head(hidden, codes, decoded), decoded, hidden)

    def _predict_newest(self, observation: Observation, noise: Tensor) -> HeadOutputs:
        """Predicts only at the newest timestep's query. Uniform noise (B, G, K) samples the codes."""
        state = observation.state.to(self.device)
        cameras = observation.encoded or self.camera_features(self.encode_images(observation.images), observation.task)
        past = self.summarize(observation.history)
        waypoint = self.estimate_waypoint(state, cameras, observation.task, past).combined() if self.waypoints else None
        tokens = self.embed(state, cameras, observation.task, past, waypoint)
        newest = self.tokens.query_positions[self.config.n_frames - 1, None]
        choose = drawn_codes(noise.to(self.device)[:, None], self.config.bet_softmax_temperature)
        return self.predict(tokens, newest, choose)

    def predict_chunk(self, observation: Observation, noise: Tensor) -> Tensor:
        """The chunk (B, C, A) from the newest timestep on, in the dataset's units."""
        chunks = self._predict_newest(observation, noise).chunks
        return self.targets.to_actions(chunks[:, 0], observation.state[:, -1].to(self.device))

    def describe(self, state: Tensor, encoded: list[Tensor], task: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """Each camera's features (B, F, D), and the newest timestep's descriptors (B, D) for the status table."""
        task = None if task is None else task.to(self.device)
        cameras = []
        parts = [self.state(state.to(self.device))]
        for encoder, maps in zip(self.encoders, encoded, strict=True):
            descriptors = encoder.describe(maps, task)
            cameras.append(descriptors[0])
            parts += descriptors
        return cameras, [part[:, -1].float() for part in parts]

    def plan(
        self, state: Tensor, encoded: list[Tensor], task: Tensor | None, history: Tensor | None, noise: Tensor
    ) -> ModelPlan:
        """Everything that a robot gets from one plan. Without a status table, progress and novelty score are 0."""
        cameras, parts = self.describe(state, encoded, task)
        outputs = self._predict_newest(Observation(state, [], cameras, task, history), noise)

        def to_actions(scaled: Tensor) -> Tensor:
            actions = self.targets.to_actions(scaled[:, 0], state[:, -1].to(self.device))
            return actions[:, self.config.n_skipped_actions :]

        chunk = to_actions(outputs.chunks)
        decoded = to_actions(outputs.decoded)
        progress = novelty = 0 * chunk[:, 0, 0]
        if self.status_table:
            table_task = task.to(self.device) if self.task and task is not None else None
            past = self.summarize(history)
            progress, novelty = self.status_table(torch.cat(parts, dim=1), table_task, past.progress if past else None)
        probabilities = outputs.logits[:, 0].softmax(dim=-1)
        by_camera = [
            encoder.keypoints_in_image(*pair) for encoder, *pair in zip(self.encoders, encoded, cameras, strict=True)
        ]
        keypoints = torch.stack(by_camera, dim=1) if by_camera else chunk.new_zeros(len(chunk), 0, 0, 2)
        return ModelPlan(chunk, progress, novelty, outputs.codes[:, 0], probabilities, chunk - decoded, keypoints)
