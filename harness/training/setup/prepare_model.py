"""Loads the policy and applies the method to it, so that an engine can place it."""

import logging
import weakref
from dataclasses import dataclass
from itertools import chain, islice

import torch
from torch import Tensor

from harness.core.errors import UserError
from harness.core.method import Calibration, Method
from harness.core.settings.capabilities import ONE_PROCESS, PHASES, UNSCALED_LOSS, WHOLE_GRADIENTS
from harness.core.settings.method import MethodSettings
from harness.core.types import Example
from harness.distributed.context import DistContext
from harness.engines.auto import choose_engine
from harness.engines.precision import PRECISIONS
from harness.engines.settings import EngineSettings
from harness.methods.application import apply_method
from harness.models.adapters.added_tensors import check_all_is_saved
from harness.models.adapters.custom_adapter import get_stored_buffers
from harness.models.adapters.quantization import count_weights, quantize
from harness.models.gradient_checkpointing import enable_gradient_checkpointing
from harness.models.heads.value_head import StoredHead, make_value_head, read_stored_head
from harness.models.introspection import get_untied_head_parameters
from harness.models.io.loader import load_policy
from harness.models.param_kinds import get_param_kinds
from harness.models.policy import Policy
from harness.optim.imported.settings import IMPORTED
from harness.optim.lr_scales import check_module_scales
from harness.optim.lr_scheduler import check_lr_patterns
from harness.optim.settings import OptimizerSettings
from harness.storage.cache import hash_json
from harness.storage.checkpoint import Checkpoint
from harness.storage.mmap_offload import Offloader, to_mmap
from harness.storage.run_folder import JsonObject
from harness.training.seeding import seed_everything
from harness.training.setup.provenance import describe_environment
from harness.training.setup.run_spec import RunSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedModel:
    """A run whose policy is adapted and identical on all ranks, but still in CPU memory."""

    spec: RunSpec
    ranks: DistContext
    policy: Policy
    engine: EngineSettings
    """The chosen engine, which is never `auto`."""
    engine_reason: str

    def count_parameters(self) -> dict[str, int]:
        trainable = sum(self.policy.get_parameter(name).numel() for name in self.policy.ever_trainable_names())
        return {"trainable": trainable, "total": count_weights(self.policy)}

    def describe(self) -> JsonObject:
        """Returns the fields of `run.json` that are known before the policy is placed."""
        own = {"parameters": self.count_parameters(), "engine": self.engine.name}
        return self.spec.describe() | own | describe_environment(self.ranks, self.spec.settings)


def prepare_model(spec: RunSpec, ranks: DistContext, checkpoint: Checkpoint | None = None) -> PreparedModel:
    """Loads and adapts the policy, adds the stage's head, and chooses the engine."""
    settings = spec.settings
    spec.aux_models.fetch_weights(ranks)
    policy = load_initial_policy(spec, spec.method, ranks, checkpoint)
    if settings.train.gradient_checkpointing:
        offloads = bool(settings.train.offload_activations)
        if offloads and ranks.device.type == "cpu":
            log.warning("train.offload_activations has no effect without a GPU.")
        enable_gradient_checkpointing(policy.lm, offloads=offloads and ranks.device.type != "cpu")
    head = settings.stage.requirements().head
    add_head(policy, head, read_stored_head(policy.source) if head in ("score", "value") else None)
    check_lr_settings(settings.optimizer, policy)
    check_all_is_saved(policy, settings.method.name)
    policy.enter_phase(spec.method.phase(1))
    if not policy.trainable_parameters():
        raise UserError(f"method={settings.method.name} leaves nothing to train in the first step.")
    precision = PRECISIONS[settings.train.precision]
    engine, reason = choose_engine(settings.engine, policy, precision, ranks, settings.model.quantization)
    return PreparedModel(spec, ranks, policy, engine, reason)


def check_lr_settings(optimizer: OptimizerSettings, policy: Policy) -> None:
    """Checks that each learning-rate pattern and module scale applies to a parameter that trains."""
    trainable = policy.ever_trainable_names()
    kinds = get_param_kinds(policy)
    check_lr_patterns(optimizer, trainable)
    check_module_scales(optimizer, {kinds[name] for name in trainable})


def load_initial_policy(
    spec: RunSpec, method: Method, ranks: DistContext, checkpoint: Checkpoint | None = None
) -> Policy:
    """Returns the policy as it is at step 0. All ranks get rank 0's values of the newly initialised tensors."""
    calibration = _make_calibration(spec, ranks, checkpoint)
    policy, new_tensors = ranks.main_process_first(lambda: _load_adapted_policy(spec, method, ranks, calibration))
    ranks.broadcast_from_main(new_tensors)
    return policy


def add_head(policy: Policy, kind: str, stored: StoredHead | None) -> None:
    """Adds the head that the stage requires. A score head has no bias, which would cancel in its loss."""
    if kind in ("score", "value"):
        policy.add_head(make_value_head(policy.lm, stored, bias=kind == "value"))
    if kind == "score" and not policy.adapter:
        for parameter in get_untied_head_parameters(policy.lm):
            parameter.requires_grad_(False)


def _make_calibration(spec: RunSpec, ranks: DistContext, checkpoint: Checkpoint | None) -> Calibration:
    settings = spec.settings

    def take_examples(count: int) -> list[Example]:
        batches = map(spec.batches.at, range(1, spec.batches.steps_in(1) + 1))
        return list(islice(chain.from_iterable(batches), count))

    dtype = PRECISIONS[settings.train.precision].compute
    key = hash_json(spec.meta_model.source.fingerprint(spec.cache), repr(settings.model), settings.seed, dtype)
    resumed_adapter = checkpoint.parts["weights"]["origin"]["adapter_config"] if checkpoint else None
    return Calibration(take_examples, ranks.device, dtype, spec.cache / "calibration" / key[:32], resumed_adapter)


def _load_adapted_policy(
    spec: RunSpec, method: Method, ranks: DistContext, calibration: Calibration
) -> tuple[Policy, list[Tensor]]:
    """Returns the policy, and those of its tensors that were initialised rather than loaded."""
    settings = spec.settings
    offload = make_cpu_offload(spec, ranks)
    continues_lora = settings.method.continues_adapter and spec.meta_model.source.last_adapter_config is not None
    policy = load_policy(spec.meta_model, keep_last_adapter=continues_lora, offload=offload)
    loaded = weakref.WeakValueDictionary({id(parameter): parameter for parameter in policy.parameters()})
    seed_everything(settings.seed, step=0, rank=0)
    with torch.random.fork_rng([]):  # what `adapt` draws must not depend on whether the calibration was cached
        method.calibrate(policy, calibration)
    apply_method(method, policy)
    _check_needs_are_declared(settings.method, method, policy)
    _check_optimizer_follows_plans(settings.optimizer, method, policy)
    _warn_about_unused_component_lrs(settings.optimizer, policy)
    spec.aux_models.attach_shared(policy)
    quantize(policy, settings.model.quantization, PRECISIONS[settings.train.precision].compute, ranks.device, offload)
    method.initialise(policy)
    spec.aux_models.check_base_is_initial_policy(policy)
    new_tensors = [parameter for _, parameter in policy.trainable_parameters() if id(parameter) not in loaded]
    new_tensors += [policy.get_parameter(name) for name in policy.save_info.added_frozen]
    if policy.save_info.plugin_tensors:
        log.warning(
            "method=%s adds tensors, and has no `save`, `load` or `merge`. Only your own code can load its result.",
            settings.method.name,
        )
    if policy.source.base.is_from_scratch:  # another processor may draw other numbers from the same seed
        new_tensors = list(policy.parameters())
    elif policy.source.expansion.vlm:
        new_tensors += [
            tensor for name, tensor in policy.named_parameters() if policy.get_component(name) == "connector"
        ]
    return policy, [*new_tensors, *get_stored_buffers(policy).values()]


def _check_needs_are_declared(settings: MethodSettings, method: Method, policy: Policy) -> None:
    """Rejects a plug-in that uses a capability without declaring it, which would give wrong results on some engines."""
    plans = [method.plan(name, parameter) for name, parameter in policy.trainable_parameters()]
    if not plans:
        raise UserError(f"method={settings.name} leaves nothing to train.")
    is_eager = any(plan.eager for plan in plans)
    uses = {
        WHOLE_GRADIENTS: any(plan.subspace for plan in plans) or method.has_update_hooks,
        PHASES: method.phase(1) is not None,
        ONE_PROCESS: is_eager,
        UNSCALED_LOSS: is_eager,
    }
    for capability, is_used in uses.items():
        if is_used and capability not in settings.needs():
            raise UserError(
                f"method={settings.name} relies on {capability.upper()}. Return that from its settings' `needs`."
            )


def _check_optimizer_follows_plans(optimizer: OptimizerSettings, method: Method, policy: Policy) -> None:
    plans = (method.plan(name, parameter) for name, parameter in policy.trainable_parameters())
    if optimizer.name == IMPORTED and any(plan.subspace or plan.eager for plan in plans):
        raise UserError(
            f"method={method.settings.name} steps the optimizer on tensors of its own, which "
            f"{optimizer.display_name} may not allow. Use optimizer=adamw."
        )


def _warn_about_unused_component_lrs(optimizer: OptimizerSettings, policy: Policy) -> None:
    trained = {policy.get_component(name) for name, _ in policy.trainable_parameters()}
    for component, lr in (("tower", optimizer.tower_lr), ("connector", optimizer.connector_lr)):
        if lr is not None and component not in trained:
            log.warning("optimizer.%s_lr does nothing, since no %s trains.", component, component)


def make_cpu_offload(spec: RunSpec, ranks: DistContext) -> Offloader:
    """Returns a function that memory-maps a tensor. With one process, which holds the whole model, it does nothing."""
    if ranks.world_size == 1:
        return lambda tensor: tensor
    return lambda tensor: to_mmap(tensor, spec.cache)
