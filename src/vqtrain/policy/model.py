"""VQ-BeT, put together from its parts."""

from typing import cast

import torch
from torch import Tensor, nn

from vqtrain.config.features import Features
from vqtrain.config.policy import PolicyConfig
from vqtrain.observation import Observation
from vqtrain.pixels import resize
from vqtrain.policy.encoder import Encoder
from vqtrain.policy.encoders import encoder_named
from vqtrain.policy.heads import Chooser, CodeHead, OffsetHead, OutlineHead, SmoothOffsetHead, drawn_codes
from vqtrain.policy.history import HistoryEncoder, Summary
from vqtrain.policy.normalization import ActionTargets, StateInput
from vqtrain.policy.precision import in_float32
from vqtrain.policy.status_table import StatusTable
from vqtrain.policy.tokenizer import Tokenizer
from vqtrain.policy.tokens import LAYOUTS, TaskInput
from vqtrain.policy.transformer import Transformer
from vqtrain.policy.waypoints import Estimates, WaypointPredictor


class VQBeT(nn.Module):
    def __init__(self, config: PolicyConfig, features: Features) -> None:
        super().__init__()
        self.config = config
        self.features = features
        action_width = len(features.action_names)
        self.targets = ActionTargets(config, features)
        self.tokenizer = Tokenizer(config, action_width)
        self.state = StateInput(config, features)
        n_tasks = len(features.tasks) * features.takes_task
        encoders = [encoder_named(config.vision_backbone)(config, camera, n_tasks) for camera in features.cameras]
        self.cameras = nn.ModuleList(encoders)
        n_context = bool(config.memory_steps) + bool(features.grippers)
        self.tokens = LAYOUTS[config.token_layout](config, self.state.width, encoders, n_context)
        self.task = TaskInput(config, len(features.tasks), self.state.width) if features.takes_task else None
        self.transformer = Transformer(config)
        self.code_head = CodeHead(config)
        self.offset_head = (SmoothOffsetHead if config.smooth_offsets else OffsetHead)(config, action_width)
        sizes = sum(encoder.width for encoder in encoders), len(features.state_names)
        self.outline_head = OutlineHead(*sizes) if config.outline_loss_weight and all(sizes) else None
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
        self.memory: StatusTable | None = None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def device(self) -> torch.device:
        return self.tokens.query.device

    @property
    def encoders(self) -> list[Encoder]:
        return cast(list[Encoder], list(self.cameras))

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """Each camera's uint8 frames (B, F, H, W, 3), of any resolution, encoded as far as the task plays no part."""
        return [
            encoder(resize(stack.flatten(0, 1), camera.resized).unflatten(0, stack.shape[:2]).to(self.device))
            for encoder, camera, stack in zip(self.cameras, self.features.cameras, images, strict=True)
        ]

    def camera_features(self, encoded: list[Tensor], task: Tensor | None) -> list[Tensor]:
        """From `encode_images` on to each camera's features (B, F, D)."""
        task = None if task is None else task.to(self.device)
        return [encoder.features(own, task) for encoder, own in zip(self.encoders, encoded, strict=True)]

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

    def predict(self, tokens: Tensor, queries: Tensor, choose: Chooser) -> tuple[Tensor, Tensor, Tensor]:
        """Logits (B, Q, G, K), codes (B, Q, G) and scaled chunks (B, Q, C, A) at the `queries` positions."""
        outputs = self.transformer(tokens, queries)
        with in_float32(outputs):
            logits, codes = self.code_head(outputs, choose)
            return logits, codes, self.tokenizer.decode(codes).detach() + self.offset_head(outputs, codes)

    def predict_chunk(self, observation: Observation, noise: Tensor) -> Tensor:
        """The chunk (B, C, A) from the newest step on, in the dataset's units. Uniform noise (B, G, K) draws codes."""
        state = observation.state.to(self.device)
        noise = noise.to(self.device)
        cameras = observation.encoded or self.camera_features(self.encode_images(observation.images), observation.task)
        past = self.summarize(observation.history)
        waypoint = self.estimate_waypoint(state, cameras, observation.task, past).combined() if self.waypoints else None
        tokens = self.embed(state, cameras, observation.task, past, waypoint)
        newest = self.tokens.query_positions[self.config.n_frames - 1, None]
        _, _, chunks = self.predict(tokens, newest, drawn_codes(noise[:, None], self.config.bet_softmax_temperature))
        return self.targets.to_actions(chunks[:, 0], state[:, -1])

    def describe(self, state: Tensor, encoded: list[Tensor], task: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """Each camera's features (B, F, D), and the parts (B, D) by which the memory knows the newest step."""
        task = None if task is None else task.to(self.device)
        cameras = []
        parts = [self.state(state.to(self.device))]
        for encoder, own in zip(self.encoders, encoded, strict=True):
            seen = encoder.describe(own, task)
            cameras.append(seen[0])
            parts += seen
        return cameras, [part[:, -1].float() for part in parts]

    def predict_with_status(
        self, state: Tensor, encoded: list[Tensor], task: Tensor | None, history: Tensor | None, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The chunk (B, C, A) less its skipped actions; the progress and the strangeness (B,), or 0 if unknown."""
        cameras, parts = self.describe(state, encoded, task)
        chunk = self.predict_chunk(Observation(state, [], cameras, task, history), noise)[
            :, self.config.n_skipped_actions :
        ]
        if self.memory is None:
            return chunk, 0 * chunk[:, 0, 0], 0 * chunk[:, 0, 0]
        own_task = task.to(self.device) if self.task and task is not None else None
        past = self.summarize(history)
        progress, novelty = self.memory(torch.cat(parts, dim=1), own_task, past.progress if past else None)
        return chunk, progress, novelty
