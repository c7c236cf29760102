"""The frozen models that a stage needs beside the policy, such as a reference, a reward model or a teacher."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from harness.core.errors import UserError
from harness.core.requirements import AuxModelSpec
from harness.core.settings.method import MethodSettings
from harness.distributed.context import DistContext
from harness.engines.base import Engine
from harness.engines.memory import EngineMemory, WeightBytes
from harness.engines.settings import DdpSettings, FsdpSettings
from harness.execution.aux_runners import SeparateAuxModel, SharedAuxModel
from harness.execution.executor import AuxModel, Executor
from harness.models.adapters.pissa import get_fixed_halves
from harness.models.adapters.quantization import quantize
from harness.models.adapters.switching import attach_frozen_adapter, is_switchable
from harness.models.adapters.weight_deltas import wrap_shape_errors
from harness.models.heads.own_head import copy_without_backbone
from harness.models.heads.value_head import ValueHead, make_value_head, read_stored_head
from harness.models.io.loader import load_policy
from harness.models.io.sources import ModelSource, WeightDelta
from harness.models.policy import Policy
from harness.models.settings import QuantizationSettings
from harness.storage.mmap_offload import Offloader


@dataclass(frozen=True)
class AuxLoadingContext:
    """What the run provides for loading its auxiliary models."""

    engine: Engine
    """The policy's engine. Auxiliary models use its ranks and its precision, and are sharded if it shards."""
    offload: Offloader
    make_executor: Callable[[Engine], Executor]
    load_initial_policy: Callable[[], Policy]
    """Loads a second copy of the policy as it is at step 0."""


class ResidentModel(NamedTuple):
    """An auxiliary model that stays in memory beside the policy."""

    meta_model: Policy
    quantization: QuantizationSettings
    copies_head: bool
    """Whether each rank keeps a whole copy of the head when the model is sharded."""


@dataclass(frozen=True)
class AuxModels:
    """Loads, shares, runs and sizes the auxiliary models of one run, whatever their names."""

    specs: Mapping[str, AuxModelSpec]
    meta_models: Mapping[str, Policy]
    """Those that a key names, without their weights. The others are the policy at step 0."""
    meta_policy: Policy
    method: MethodSettings
    quantization: QuantizationSettings
    """The policy's."""
    cache: Path

    def fetch_weights(self, ranks: DistContext) -> None:
        """Downloads the weights, and checks each scoring head before anything large is loaded."""
        for name, meta_model in self.meta_models.items():
            ranks.main_process_first(meta_model.source.fetch_weights)
            if self.specs[name].reads == "scores":
                ranks.run_on_main(partial(_check_has_score_head, meta_model))

    def find_shared(self) -> dict[str, WeightDelta | None]:
        """Returns the models that can run on the policy's own base, each with its adapter if it has one."""
        source = self.meta_policy.source
        if not self.method.leaves_base_unchanged or source.vlm or source.embedding:
            return {}
        continued = source.deltas[-1] if self.method.continues_adapter and source.last_adapter_config else None
        shared: dict[str, WeightDelta | None] = {}
        for name, spec in self.specs.items():
            if not spec.is_resident:
                continue
            if spec.name is None and (not continued or is_switchable(continued, is_continued=True)):
                shared[name] = continued
            elif spec.name and self._is_adapter_on_same_base(name, policy_adapters=int(bool(continued))):
                shared[name] = self.meta_models[name].source.deltas[-1]
        return shared

    def _is_adapter_on_same_base(self, name: str, policy_adapters: int) -> bool:
        source = self.meta_models[name].source
        if not self.specs[name].may_share_base or self.specs[name].bits or any(self.meta_policy.source.expansion):
            return False
        if not source.deltas or not is_switchable(source.deltas[-1]):
            return False
        return self._fingerprint_base(source, 1) == self._fingerprint_base(self.meta_policy.source, policy_adapters)

    def _fingerprint_base(self, source: ModelSource, adapters: int) -> list[str]:
        base = source.repositories[: len(source.repositories) - adapters]
        return [repository.fingerprint(self.cache) for repository in base]

    def attach_shared(self, policy: Policy) -> None:
        """Adds the frozen adapters and heads of the shared models to the policy."""
        for name, adapter in self.find_shared().items():
            if adapter:
                with wrap_shape_errors(adapter, self.meta_models.get(name, policy)):
                    attach_frozen_adapter(policy, name, adapter)
            if self.specs[name].reads == "scores":
                policy.add_head(load_score_head(self.meta_models[name]).requires_grad_(False), name)

    def check_base_is_initial_policy(self, policy: Policy) -> None:
        """Raises `UserError` if the bare base would stand for a policy whose new adapter is not zero."""
        uses_base = None in self.find_shared().values() or any(map(self.runs_without_adapter, self.specs))
        if not uses_base or any(get_fixed_halves(policy)):
            return
        for name, parameter in policy.named_parameters():
            if re.search(r"\.(lora_B|lora_embedding_A)\.default", name) and parameter.any():
                raise UserError(
                    f"method={self.method.name} starts with an adapter that is not zero, so its base is not the policy "
                    "at step 0. Return False from `leaves_base_unchanged` in its settings."
                )

    def runs_without_adapter(self, name: str) -> bool:
        """Returns whether a precomputed model is the policy at step 0, whose new adapter then adds nothing."""
        source = self.meta_policy.source
        is_initial_policy = not self.specs[name].is_resident and not self.specs[name].name
        is_new = not (self.method.continues_adapter and source.last_adapter_config)
        return is_initial_policy and is_new and self.method.leaves_base_unchanged and not source.vlm

    def list_logit_models(self) -> list[Policy]:
        """Returns, without weights, the models whose logits token functions read."""
        names = [name for name, spec in self.specs.items() if spec.reads == "logits"]
        return [self.meta_models.get(name, self.meta_policy) for name in names]

    def estimate_weight_bytes(self, engine: EngineMemory) -> WeightBytes:
        """Returns the memory that the models' weights take on one rank while the policy trains."""
        return sum((engine.count_frozen_weights(*model) for model in self.list_resident()), WeightBytes())

    def list_resident(self) -> list[ResidentModel]:
        """Returns the models whose own weights stay in memory while the policy trains."""
        shared = self.find_shared()
        return [
            ResidentModel(
                self.meta_models.get(name, self.meta_policy),
                self._get_quantization(spec),
                copies_head=spec.reads == "logits",
            )
            for name, spec in self.specs.items()
            if spec.is_resident and name not in shared and self._find_first_equal(name) == name
        ]

    def _get_quantization(self, spec: AuxModelSpec) -> QuantizationSettings:
        return (
            QuantizationSettings(bits=spec.bits, experts=self.quantization.experts) if spec.name else self.quantization
        )

    def load_for_training(self, context: AuxLoadingContext, executor: Executor) -> dict[str, AuxModel]:
        """Returns the models that run at every step. `executor` runs the policy, to which the shared are attached."""
        shared = self.find_shared()
        apart = self._load_all(
            [name for name, spec in self.specs.items() if spec.is_resident and name not in shared], context
        )
        return {name: SharedAuxModel(executor, name) for name in shared} | apart

    def load_for_evaluation(self, context: AuxLoadingContext) -> dict[str, AuxModel]:
        """Returns the models that evaluating a saved result needs. None shares its base."""
        return self._load_all(
            [name for name, spec in self.specs.items() if spec.is_resident and spec.is_evaluated_with], context
        )

    def _load_all(self, names: Sequence[str], context: AuxLoadingContext) -> dict[str, AuxModel]:
        load = cache(lambda name: self.load_apart(name, context))
        return {name: load(self._find_first_equal(name)) for name in names}

    def _find_first_equal(self, name: str) -> str:
        """Several sources may have one teacher, which is then loaded once."""
        own = self.specs[name]
        return next(other for other, spec in self.specs.items() if replace(spec, keys=own.keys) == own)

    def load_apart(self, name: str, context: AuxLoadingContext) -> SeparateAuxModel:
        """Loads a model with weights and an engine of its own."""
        spec = self.specs[name]
        like = context.engine
        if spec.name:
            load = partial(_load_frozen, self.meta_models[name], self._get_quantization(spec), context)
            policy = like.ranks.main_process_first(load)
        else:
            policy = context.load_initial_policy()
        with_head = policy.lm if spec.reads == "logits" else None
        if with_head and like.shards_weights:
            # The head runs inside the policy's forward pass, where this model's shards are not gathered.
            with_head = (
                copy_without_backbone(policy.lm).requires_grad_(False).to(like.ranks.device, like.precision.compute)
            )
        return SeparateAuxModel(context.make_executor(build_frozen_engine(policy, like)), with_head)


def load_score_head(meta_model: Policy) -> ValueHead:
    """Returns the stored head of a reward model."""
    source = meta_model.source
    stored = read_stored_head(source)
    if not stored or (source.parents and not stored.is_classifier):  # one of our runs with a value head is PPO's
        raise UserError(
            f"{source.key}: {source.repositories[-1].name} has no head that scores. Name a run of stage=rm."
        )
    return make_value_head(meta_model.lm, stored, bias=stored.bias is not None)


def _check_has_score_head(meta_model: Policy) -> None:
    load_score_head(meta_model)


def _load_frozen(meta_model: Policy, quantization: QuantizationSettings, context: AuxLoadingContext) -> Policy:
    like = context.engine
    policy = load_policy(meta_model, keep_last_adapter=True, offload=context.offload)
    if meta_model.is_reward_model:
        policy.add_head(load_score_head(meta_model))
    policy.requires_grad_(False)
    quantize(policy, quantization, like.precision.compute, like.ranks.device, context.offload)
    return policy


def build_frozen_engine(policy: Policy, like: Engine) -> Engine:
    """Returns an engine that only runs the model forward. It shards the model if `like` shards."""
    sharded = FsdpSettings(name="fsdp", offload=like.settings.offloads, shard_size=like.shard_size)
    settings = sharded if like.shards_weights else DdpSettings(name="ddp")
    engine: Engine = settings.build(like.ranks, like.precision)
    engine.prepare(policy.requires_grad_(False), build_optimizer=None, max_grad_norm=None)
    return engine
