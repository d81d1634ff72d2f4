"""`train`: from a config to a finished run."""

import contextlib
import dataclasses
import secrets
from collections.abc import Sequence
from pathlib import Path

from vqtrain import console
from vqtrain.checkpoints import checkpoint_folder
from vqtrain.config.commands import TrainConfig
from vqtrain.data.assembly import with_images
from vqtrain.data.findings import Findings
from vqtrain.errors import UsageError
from vqtrain.files import dated_folder
from vqtrain.learning import optimizers
from vqtrain.learning.phases import tokenizer_phase, transformer_phase
from vqtrain.policy.model import VQBeT
from vqtrain.training import preparation, resume
from vqtrain.training.callbacks import Callback
from vqtrain.training.failures import lost_ranks_explained, memory_explained
from vqtrain.training.journal import Journal
from vqtrain.training.launch import Launch, launched
from vqtrain.training.loop import Loop
from vqtrain.training.plan import RunPlan, layered
from vqtrain.training.reuse import Reuse
from vqtrain.training.run_folder import Position, RunFolder
from vqtrain.training.signals import StopRequest


def train(config: TrainConfig, dataset: object = None, *, callbacks: Sequence[Callback] = ()) -> Path:
    """Train, or resume, as `config` says, and return the run's folder. `config` is left as it is.

    `dataset` is a `datasets.Dataset` to use in place of the data that `config` names.
    """
    if not (isinstance(callbacks, Sequence) and all(isinstance(one, Callback) for one in callbacks)):
        raise UsageError("callbacks must be a list of instances of vqtrain.Callback.")
    config = layered(config, is_handed_data=dataset is not None)
    with lost_ranks_explained(), launched(config) as launch, contextlib.ExitStack() as held:
        held.enter_context(memory_explained("training", config))
        folder = RunFolder(launch.gather(config.output_dir or dated_folder("train", config.job_name))[0])
        checkpoint = None
        with launch.together():
            if launch.is_main:
                held.enter_context(folder.locked())
                checkpoint = resume.find_checkpoint(folder.path, config.resume, config.checkpoint_path)
        checkpoint = launch.gather(checkpoint)[0]
        if not _is_complete(config, launch, folder, checkpoint, dataset):
            _run(config, launch, folder, checkpoint, dataset, callbacks, held)
        return folder.path


def _is_complete(
    config: TrainConfig, launch: Launch, folder: RunFolder, checkpoint: Path | None, handed: object
) -> bool:
    with launch.together():
        step = resume.read_position(checkpoint).step if checkpoint else 0
        if checkpoint:
            resume.check_resumable(resume.read_config(checkpoint), config)
    end = max(step, config.steps)
    has_its_policy = step == end or not config.save_checkpoint
    if launch.gather(has_its_policy and folder.is_finished_at(end))[0]:
        with launch.together():
            if checkpoint and launch.is_main:
                preparation.check_same_data(config, checkpoint, handed)
        console.say(f"The run in {folder.path} is complete at step {end}. To train longer, raise --steps.")
        return True
    if step > config.steps:
        raise launch.told_once(
            UsageError(
                f"The run is unfinished, but it is already at step {step}, which is past --steps={config.steps}. Raise "
                "--steps."
            )
        )
    return False


def _run(
    config: TrainConfig,
    launch: Launch,
    folder: RunFolder,
    checkpoint: Path | None,
    handed: object,
    callbacks: Sequence[Callback],
    held: contextlib.ExitStack,
) -> None:
    with launch.together():
        start = preparation.Start.read(config, checkpoint)
        with memory_explained("reading the data", config):
            request, dataset = preparation.survey(config, start, handed, Findings())
            request.finds_unusual = launch.is_main
            plan = preparation.plan_run(config, start, request, with_images(dataset, request), launch)
        if start.config:
            for change in resume.describe_changes(start.config, config, plan.config):
                console.say(change)
        is_scored_first = start.policy and start.policy.trained == "policy" and plan.evaluates_at(plan.config.steps)
        original = start.model_to_fine_tune(plan) if is_scored_first else None
        model, average, evaluator, batches, reuse = preparation.build(plan, start, launch)
    position = _position(plan, launch, batches.global_size, start.snapshot.position if start.snapshot else None)
    if checkpoint and checkpoint != checkpoint_folder(folder.path, position.step):
        position.branched_from = position.name
        position.run_id = _new_run_id(launch)
    optimizer_state = start.snapshot.optimizer_state if start.snapshot else {}
    del start  # It holds a second copy of the weights.
    with launch.together():
        journal = Journal(plan, launch, folder, position, model, callbacks)

    stop = StopRequest()
    held.enter_context(stop.listening())
    _summarize(plan, launch, model, position, folder.path, checkpoint, reuse)
    journal.begin(checkpoint, held)
    if original:
        scores = evaluator.evaluate(0, original.to(launch.device), lambda: launch.is_stopping(bool(stop.number)))
        if scores:
            journal.log_evaluation(original, scores)
    del original
    if position.step + 1 in plan.tokenizer_steps:
        phase = tokenizer_phase(model, plan.setup, batches)
        optimizers.load_state(phase.optimizers, model, optimizer_state)
        Loop(phase, batches, evaluator, journal, stop).run()
    if config.tokenizer_only:
        console.say(
            f"The tokenizer is trained. Use it with --policy.path={folder.path}, or continue this run with "
            "--resume=true."
        )
        return
    phase = transformer_phase(model, plan.setup, average)
    optimizers.load_state(phase.optimizers, model, optimizer_state)
    del optimizer_state
    if position.step < plan.config.steps:
        batches.prepare_features(model)
        held.callback(batches.close)
    Loop(phase, batches, evaluator, journal, stop).run()
    journal.finish(phase.policy_model)


def _new_run_id(launch: Launch) -> str:
    return launch.gather(secrets.token_hex(6))[0]


def _position(plan: RunPlan, launch: Launch, global_batch_size: int, saved: Position | None) -> Position:
    identity, *others = launch.gather(plan.data_identity)
    for other in others:
        if other != identity:
            raise launch.told_once(
                UsageError(f"The ranks read different data: {identity} and {other}. Copy the dataset again.")
            )
    if not saved:
        return Position(_new_run_id(launch), 0, 0, global_batch_size, identity)
    if saved.global_batch_size != global_batch_size:
        console.warn(
            f"The global batch was {saved.global_batch_size} and is now {global_batch_size}. The run continues at the "
            f"same learning rate. --global_batch_size={saved.global_batch_size} restores it."
        )
    return dataclasses.replace(saved, global_batch_size=global_batch_size)


def _summarize(
    plan: RunPlan,
    launch: Launch,
    model: VQBeT,
    position: Position,
    run: Path,
    checkpoint: Path | None,
    reuse: Reuse | None,
) -> None:
    config = plan.config
    precision = "bf16" if launch.is_bf16 else "float32"
    device = [f"{launch.device} ({launch.device_reason})", precision]
    if launch.is_compiled:
        device.append("compiled")
    if launch.records_graphs:
        device.append("as CUDA graphs")
    batch = f"{position.global_batch_size} samples"
    if launch.n_ranks > 1:
        batch += f", shared by {launch.n_ranks} processes"
    if config.gradient_accumulation_steps > 1:
        batch += f", accumulated over {config.gradient_accumulation_steps} passes"
    rows = [
        ["device", ", ".join(device)],
        *preparation.describe(plan),
        ["parameters", f"{sum(parameter.numel() for parameter in model.parameters()):,}, including frozen ones"],
        ["global batch", batch],
        [
            "steps",
            f"{len(plan.tokenizer_steps):,} for the tokenizer, "
            f"then {len(plan.transformer_steps):,} for the transformer",
        ],
        ["output", str(run)],
    ]
    if checkpoint:
        rows.append(["resuming", f"after step {position.step}, from {checkpoint}"])
    elif config.policy.path:
        tokenizer = "with a new" if plan.tokenizer_steps else "keeping its"
        rows.append(["fine-tuning", f"{config.policy.path}, {tokenizer} tokenizer"])
    if reuse:
        rows.append(["loaded", ", ".join(reuse.loaded) or "nothing"])
        rows.append(["new", ", ".join(reuse.new) or "nothing"])
    console.say(console.table(rows))
