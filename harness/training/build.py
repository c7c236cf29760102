"""From checked inputs to the parts that train."""

import gc
import logging
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from harness.config.engines import DdpSettings, EngineSettings, FsdpSettings
from harness.config.features import ONE_PROCESS, PHASES, UNSCALED_LOSS, WHOLE_GRADIENTS
from harness.config.model import Quantization
from harness.contracts import Example, Stage
from harness.engines.base import Engine
from harness.engines.choosing import choose_engine
from harness.engines.ddp import Eager
from harness.engines.precision import PRECISIONS
from harness.engines.ranks import Ranks
from harness.errors import UserError
from harness.models import fast_path
from harness.models.batches import Layout, Packed, Padded
from harness.models.loading import load_policy
from harness.models.pissa import fixed_halves
from harness.models.policy import Policy
from harness.models.quantizing import count_weights, quantize
from harness.optim.rates import Rates
from harness.stages.router_loss import WithRouterLoss
from harness.storage.cache import cache_root
from harness.storage.checkpoint import Checkpoint
from harness.storage.run_folder import RunFolder
from harness.storage.spilling import Spill, spilled
from harness.training.checkpoints import Checkpointer, OptimizerState, Position, Weights
from harness.training.executor import Executor, token_budget
from harness.training.inputs import Inputs
from harness.training.loop import Loop
from harness.training.provenance import describe_environment
from harness.training.reference import ReferenceScores
from harness.training.seeding import seed_everything
from harness.training.stopping import Stop

log = logging.getLogger(__name__)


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
        trainable = sum(self.policy.get_parameter(name).numel() for name in self.policy.tuned_names())
        return {"trainable": trainable, "total": count_weights(self.policy)}

    def describe(self) -> dict[str, Any]:
        own = {"parameters": self.count_parameters(), "engine": self.engine.name}
        return self.inputs.describe() | own | describe_environment(self.ranks)


def prepare(inputs: Inputs, ranks: Ranks) -> Prepared:
    settings = inputs.settings
    if inputs.reference_skeleton:
        ranks.leader_first(inputs.reference_skeleton.source.fetch_weights)
    policy, made = ranks.leader_first(lambda: _adapted_policy(inputs, ranks))
    ranks.adopt_leaders(made)
    if settings.train.gradient_checkpointing:
        policy.lm.gradient_checkpointing_enable({"use_reentrant": False})
        policy.lm.disable_input_require_grads()  # or the backward pass would go on below what trains
    policy.reports_router_loss = bool(settings.model.router_loss)
    policy.enter(inputs.method.phase(1))
    engine = choose_engine(settings, policy, PRECISIONS[settings.train.precision], ranks)
    return Prepared(inputs, ranks, policy, *engine)


def _adapted_policy(inputs: Inputs, ranks: Ranks) -> tuple[Policy, list[Tensor]]:
    """Also returns the tensors that the method made."""
    settings, spill = inputs.settings, _spill(inputs, ranks)
    policy = load_policy(inputs.skeleton, keep_last_adapter=settings.method.continues_adapter, spill=spill)
    loaded = weakref.WeakValueDictionary({id(parameter): parameter for parameter in policy.parameters()})
    seed_everything(settings.seed, step=0, rank=0)
    inputs.method.adapt(policy)
    _check_needs_are_declared(inputs, policy)
    quantize(policy, settings.model.quantization, PRECISIONS[settings.train.precision].compute, ranks.device, spill)
    inputs.method.initialise(policy)
    made = [parameter for _, parameter in policy.trainable_parameters() if id(parameter) not in loaded]
    return policy, [*made, *(half for _, half in fixed_halves(policy))]


def _check_needs_are_declared(inputs: Inputs, policy: Policy) -> None:
    """A plug-in that uses more than it says would run, wrongly, on an engine that should have refused it."""
    method, name = inputs.method, inputs.settings.method.name
    plans = [method.plan(*named) for named in policy.trainable_parameters()]
    if not plans:
        raise UserError(f"method={name} leaves nothing to train.")
    is_eager = any(plan.eager for plan in plans)
    uses = {WHOLE_GRADIENTS: any(plan.subspace for plan in plans), PHASES: method.phase(1) is not None}
    for feature, is_used in (uses | {ONE_PROCESS: is_eager, UNSCALED_LOSS: is_eager}).items():
        if is_used and feature not in inputs.settings.method.needs():
            raise UserError(f"method={name} relies on {feature.upper()}. Return that from its settings' `needs`.")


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

    engine = _engine(prepared)
    if inputs.reference_skeleton:  # before the policy takes the device's memory
        scores.fill(_reference_executor(inputs, inputs.reference_skeleton, engine), rows_ahead, stop.check)
        gc.collect()
    rates = Rates(settings.optimizer, settings.schedule, inputs.method, inputs.total_steps)
    engine.prepare(prepared.policy, rates.make_optimizer, settings.train.max_grad_norm)
    executor = _executor(engine, inputs)
    if settings.stage.uses_reference and not inputs.reference_skeleton:
        scores.fill(executor, rows_ahead, stop.check)  # no checkpoint is restored yet: this is step 0's policy
    stage: Stage = settings.stage.build(scores)
    if settings.model.router_loss:
        stage = WithRouterLoss(stage, settings.model.router_loss)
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
        engine.enter(inputs.method.phase(max(checkpoint.step, 1)))
        checkpointer.restore(checkpoint)
    return Loop(
        settings, inputs.total_steps, position, inputs.dataset, inputs.batches,
        stage, inputs.method, executor, rates, checkpointer, stop,
    )  # fmt: skip


def _engine(prepared: Prepared) -> Engine:
    method, precision = prepared.inputs.method, PRECISIONS[prepared.inputs.settings.train.precision]
    if any(method.plan(*named).eager for named in prepared.policy.trainable_parameters()):
        return Eager(prepared.engine, prepared.ranks, precision)
    engine: Engine = prepared.engine.build(prepared.ranks, precision)
    return engine


def _reference_executor(inputs: Inputs, skeleton: Policy, like: Engine) -> Executor:
    """Sharded if the policy is."""
    spill, quantization = (
        _spill(inputs, like.ranks),
        Quantization(bits=getattr(inputs.settings.stage, "ref_bits", None)),
    )

    def load() -> Policy:
        policy = load_policy(skeleton, keep_last_adapter=True, spill=spill).requires_grad_(False)
        quantize(policy, quantization, like.precision.compute, like.ranks.device, spill)
        return policy

    reference = like.ranks.leader_first(load)
    offload = getattr(like.settings, "offload", False)
    settings = FsdpSettings(name="fsdp", offload=offload) if like.shards_weights else DdpSettings(name="ddp")
    engine: Engine = settings.build(like.ranks, like.precision)
    engine.prepare(reference, make_optimizer=None, max_grad_norm=None)
    return _executor(engine, inputs)


def _executor(engine: Engine, inputs: Inputs) -> Executor:
    layout = _choose_layout(engine, inputs.settings.model.fast_path, inputs.dataset.longest_row())
    return Executor(engine, layout, token_budget(inputs.settings.train, on_cpu=engine.ranks.device.type == "cpu"))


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
