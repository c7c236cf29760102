"""From checked inputs to the parts that train."""

import gc
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from harness.config.engines import DdpSettings, EngineSettings, FsdpSettings
from harness.contracts import Example, Stage
from harness.engines.base import Engine
from harness.engines.choosing import choose_engine
from harness.engines.precision import PRECISIONS
from harness.engines.ranks import Ranks
from harness.models import fast_path
from harness.models.batches import Layout, Packed, Padded
from harness.models.loading import load_policy, quantization_options
from harness.models.patches import Spill
from harness.models.policy import Policy
from harness.optim.rates import Rates
from harness.storage.cache import cache_root
from harness.storage.checkpoint import Checkpoint
from harness.storage.run_folder import RunFolder
from harness.storage.spilling import spilled
from harness.training.checkpoints import Checkpointer, OptimizerState, Position, Weights
from harness.training.executor import Executor
from harness.training.inputs import Inputs
from harness.training.loop import Loop
from harness.training.provenance import describe_environment
from harness.training.reference import ReferenceScores
from harness.training.seeding import seed_everything
from harness.training.stopping import Stop

log = logging.getLogger(__name__)

CPU_TOKEN_BUDGET = 1024
ACCELERATOR_TOKEN_BUDGET = 4096


@dataclass(frozen=True)
class Prepared:
    """A run that is ready to take its device. The policy is adapted, still on the host, and alike on all ranks."""

    inputs: Inputs
    ranks: Ranks
    policy: Policy
    engine: EngineSettings
    """Never `auto`."""
    engine_reason: str

    def count_parameters(self) -> dict[str, int]:
        trainable = sum(parameter.numel() for _, parameter in self.policy.trainable_parameters())
        return {"trainable": trainable, "total": sum(parameter.numel() for parameter in self.policy.parameters())}

    def describe(self) -> dict[str, Any]:
        own = {"parameters": self.count_parameters(), "engine": self.engine.name}
        return self.inputs.describe() | own | describe_environment(self.ranks)


def prepare(inputs: Inputs, ranks: Ranks) -> Prepared:
    settings = inputs.settings
    if inputs.reference_skeleton:
        ranks.leader_first(inputs.reference_skeleton.source.fetch_weights)
    policy = ranks.leader_first(lambda: _adapted_policy(inputs, ranks))
    if settings.train.gradient_checkpointing:
        policy.lm.gradient_checkpointing_enable({"use_reentrant": False})
    engine = choose_engine(settings.engine, policy, PRECISIONS[settings.train.precision], ranks, settings.needs())
    return Prepared(inputs, ranks, policy, *engine)


def _adapted_policy(inputs: Inputs, ranks: Ranks) -> Policy:
    policy = load_policy(
        inputs.skeleton, keep_last_adapter=inputs.settings.method.continues_adapter, spill=_spill(inputs, ranks)
    )
    seed_everything(inputs.settings.seed, step=0, rank=0)
    inputs.method.adapt(policy)
    return policy


def _spill(inputs: Inputs, ranks: Ranks) -> Spill:
    """One process holds the whole model anyway."""
    cache = cache_root(inputs.settings.data.cache_dir)
    return lambda tensor: spilled(tensor, cache) if ranks.size > 1 else tensor


def build_loop(prepared: Prepared, stop: Stop, checkpoint: Checkpoint | None) -> Loop:
    inputs, ranks, settings = prepared.inputs, prepared.ranks, prepared.inputs.settings
    scores = ReferenceScores(cache_root(settings.data.cache_dir), ranks.device)

    def rows_ahead() -> Iterator[Example]:
        steps = range(checkpoint.step + 1 if checkpoint else 1, inputs.total_steps + 1)
        return chain(inputs.batches.distinct_examples(steps), *map(inputs.dataset.examples, ("eval", "test")))

    engine: Engine = prepared.engine.build(ranks, PRECISIONS[settings.train.precision])
    if inputs.reference_skeleton:  # before the policy takes the device's memory
        scores.fill(_reference_executor(inputs, inputs.reference_skeleton, engine), rows_ahead, stop.check)
        gc.collect()
    rates = Rates(settings.optimizer, settings.schedule, inputs.method, inputs.total_steps)
    engine.prepare(prepared.policy, rates.make_optimizer, settings.train.max_grad_norm)
    executor = _executor(engine, inputs)
    if settings.stage.uses_reference and not inputs.reference_skeleton:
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


def _reference_executor(inputs: Inputs, skeleton: Policy, like: Engine) -> Executor:
    """Sharded if the policy is, unless it is quantized."""
    bits = getattr(inputs.settings.stage, "ref_bits", None)
    options = quantization_options(bits, like.precision.compute, like.ranks.device) if bits else {}
    options["spill"] = _spill(inputs, like.ranks)
    reference = like.ranks.leader_first(lambda: load_policy(skeleton, keep_last_adapter=True, **options))
    reference.requires_grad_(False)
    offload = getattr(like.settings, "offload", False)
    settings = (
        FsdpSettings(name="fsdp", offload=offload) if like.shards_weights and not bits else DdpSettings(name="ddp")
    )
    engine: Engine = settings.build(like.ranks, like.precision)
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
