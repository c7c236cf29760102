"""From checked inputs to the parts that train."""

import gc
import logging
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from harness.config.settings import Settings
from harness.config.stages import ReferenceSettings
from harness.contracts import Example, Stage
from harness.engines.precision import PRECISIONS
from harness.engines.ranks import Ranks
from harness.engines.single import Engine
from harness.models import fast_path
from harness.models.batches import Layout, Packed, Padded
from harness.models.loading import load_policy, quantization_options
from harness.models.policy import Policy
from harness.optim.rates import Rates
from harness.storage.cache import cache_root
from harness.storage.checkpoint import Checkpoint
from harness.storage.run_folder import RunFolder
from harness.training.checkpoints import Checkpointer, OptimizerState, Position, Weights
from harness.training.executor import Executor
from harness.training.inputs import Inputs
from harness.training.loop import Loop
from harness.training.reference import ReferenceScores
from harness.training.seeding import seed_everything
from harness.training.stopping import Stop

log = logging.getLogger(__name__)

CPU_TOKEN_BUDGET = 1024
ACCELERATOR_TOKEN_BUDGET = 4096


def adapted_policy(inputs: Inputs) -> Policy:
    """Still on the host, and the same on every rank."""
    settings = inputs.settings
    policy = load_policy(inputs.skeleton, keep_last_adapter=settings.method.continues_adapter)
    seed_everything(settings.seed, step=0, rank=0)
    inputs.method.adapt(policy)
    if settings.train.gradient_checkpointing:
        policy.lm.gradient_checkpointing_enable({"use_reentrant": False})
    return policy


def build_loop(inputs: Inputs, policy: Policy, ranks: Ranks, stop: Stop, checkpoint: Checkpoint | None) -> Loop:
    settings = inputs.settings
    scores = ReferenceScores(cache_root(settings.data.cache_dir), ranks.device)

    def rows_ahead() -> Iterator[Example]:
        steps = range(checkpoint.step + 1 if checkpoint else 1, inputs.total_steps + 1)
        return chain(inputs.batches.distinct_examples(steps), *map(inputs.dataset.examples, ("eval", "test")))

    if inputs.reference_skeleton:  # before the policy takes the device's memory
        scores.fill(_reference_executor(inputs, inputs.reference_skeleton, ranks), rows_ahead, stop.check)
        gc.collect()
    rates = Rates(settings.optimizer, settings.schedule, inputs.method, inputs.total_steps)
    engine = _engine(settings, ranks)
    engine.prepare(policy, rates.make_optimizer, settings.train.max_grad_norm)
    executor = _executor(engine, inputs)
    if (
        isinstance(settings.stage, ReferenceSettings)
        and settings.stage.uses_reference
        and not inputs.reference_skeleton
    ):
        scores.fill(executor, rows_ahead, stop.check)  # no checkpoint is restored yet: this is step 0's policy
    stage: Stage = settings.stage.build(scores)
    position = Position(unlogged={})
    parts = {
        "position": position,
        "weights": Weights(engine),
        "optimizer": OptimizerState(engine),
        "engine": engine,
        "method": inputs.method,
        "stage": stage,
    }
    run = inputs.describe() | {"config": settings.to_dict()}
    checkpointer = Checkpointer(RunFolder.of(settings), parts, run, settings.train, ranks)
    if checkpoint:
        checkpointer.restore(checkpoint)
    return Loop(
        settings, inputs.total_steps, position, inputs.dataset, inputs.batches,
        stage, inputs.method, executor, rates, checkpointer, stop,
    )  # fmt: skip


def _engine(settings: Settings, ranks: Ranks) -> Engine:
    engine: Engine = settings.engine.build(ranks, PRECISIONS[settings.train.precision])
    return engine


def _reference_executor(inputs: Inputs, skeleton: Policy, ranks: Ranks) -> Executor:
    engine, options = _engine(inputs.settings, ranks), {}
    if bits := getattr(inputs.settings.stage, "ref_bits", None):
        options = quantization_options(bits, engine.precision.compute, ranks.device)
    reference = load_policy(skeleton, keep_last_adapter=True, **options)
    reference.requires_grad_(False)
    engine.prepare(reference, make_optimizer=None, max_grad_norm=None)
    return _executor(engine, inputs)


def _executor(engine: Engine, inputs: Inputs) -> Executor:
    default = CPU_TOKEN_BUDGET if engine.ranks.device.type == "cpu" else ACCELERATOR_TOKEN_BUDGET
    layout = _choose_layout(engine, inputs.settings.model.fast_path, inputs.dataset.longest_row())
    return Executor(engine, layout, inputs.settings.train.micro_batch_tokens or default)


def _choose_layout(engine: Engine, wants_fast_path: bool, longest_row: int) -> Layout:
    policy = engine.policy

    def probe(layout: Layout) -> Tensor:
        return Executor(engine, layout, 0).run_together(fast_path.probe_examples(policy))["token_log_probs"]

    obstacle = fast_path.obstacle_in_config(policy, longest_row) if wants_fast_path else "model.fast_path is false"
    if not obstacle:
        found = fast_path.obstacle_in_practice(probe, in_fp32=engine.precision.compute == torch.float32)
        obstacle = next(filter(None, engine.ranks.gather(found)), None)
    if not obstacle:
        return Packed()
    log.info("%s takes the plain, padded path: %s.", policy.source.base.name, obstacle)
    return Padded(alone=fast_path.depends_on_length(policy.config, longest_row))
