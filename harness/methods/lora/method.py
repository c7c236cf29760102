"""LoRA, implemented with PEFT's layers."""

import copy
import logging
from dataclasses import dataclass, replace

import torch
from peft import LoraConfig
from torch import nn

from harness.core.errors import UserError
from harness.core.method import Calibration, Course, Method, ParameterPlan
from harness.methods.adapter_targets import attach_checked, check_can_take_adapter
from harness.methods.lora.config import are_expert_stacks, check_lora_config, make_lora_config, select_untrained_tokens
from harness.methods.lora.continuation import check_continuation
from harness.methods.lora.factors import (
    assign_factors,
    check_no_layer_is_zero,
    get_linear_lora_layers,
    init_dora_magnitudes,
    init_from_quantization_error,
)
from harness.methods.lora.frozen_a import freeze_a
from harness.methods.lora.initialisation import InitialAdapter, get_initial_adapter, make_init_config
from harness.methods.lora.settings import COMPUTED_INITS, LoraSettings
from harness.methods.parameter_budget import choose_size
from harness.methods.settings import ALL
from harness.models.adapters import pissa
from harness.models.introspection import has_fused_experts
from harness.models.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LrMultiplier:
    """A constant factor on the learning rate. Equal factors compare equal, and so share an optimizer group."""

    factor: float

    def __call__(self, step: int) -> float:
        return self.factor


class Lora(Method[Policy]):
    """The method that trains a low-rank adapter, and saves it in PEFT's format.

    A subclass may freeze or change the adapter's parameters after calling `super().adapt(policy)`. Frozen ones are
    saved too.
    """

    settings: LoraSettings
    _initial: InitialAdapter | None = None

    def check(self, meta_model: Policy) -> None:
        check_can_take_adapter(meta_model)
        if self.settings.continues_adapter and (saved := meta_model.source.last_adapter_config):
            check_continuation(self.settings, saved, meta_model)
            return
        if self.settings.changed_keys("target") and self.settings.parts.language_model != "method":
            raise UserError("method.target is for the language model, where method.parts turns LoRA off. Remove it.")
        self._choose_rank(meta_model)
        config = make_lora_config(self.settings, meta_model)
        check_lora_config(config, self.settings, meta_model)
        if self.settings.peft.init_lora_weights in COMPUTED_INITS:
            if meta_model.is_vlm or meta_model.source.embedding:
                raise UserError(f"{self.settings.init_key} is for language models. Remove it.")
            make_init_config(self.settings, config)
        wants_experts = ALL in self.settings.target and self.settings.experts
        if wants_experts and has_fused_experts(meta_model.lm) and not config.target_parameters:
            cause = self.settings.key_that_skips_experts or "the grouped matmul"
            log.info("method.target=all skips this model's experts, which %s does not support.", cause)
        if self.settings.peft.model_fields_set or self.settings.extra_modules:  # PEFT has rules of its own for them
            self._attach(meta_model.with_lm(copy.deepcopy(meta_model.lm)), config)

    def follow(self, course: Course, meta_model: Policy) -> None:
        self._choose_rank(meta_model)

    def _choose_rank(self, meta_model: Policy) -> None:
        """Replaces `trainable` in the settings by the rank that comes nearest to it."""
        settings = self.settings

        def attach(policy: Policy, rank: int) -> None:
            trial = copy.copy(self)
            trial.settings = settings.with_rank(rank)
            trial.adapt(policy)

        if settings.trainable:
            self.settings = settings.with_rank(choose_size(meta_model, attach, settings.trainable, "method.rank"))

    def calibrate(self, policy: Policy, calibration: Calibration) -> None:
        if self.settings.peft.init_lora_weights in COMPUTED_INITS and not policy.adapter:
            config = make_lora_config(self.settings, policy)
            self._initial = get_initial_adapter(self.settings, config, policy, calibration)

    def adapt(self, policy: Policy) -> None:
        self._is_new = not policy.adapter
        if self._is_new:
            config = make_lora_config(self.settings, policy)
            untrained_tokens = select_untrained_tokens(self.settings, policy, config)
            shape = self._initial.shape if self._initial else {}
            self._attach(policy, replace(config, trainable_token_indices=untrained_tokens or None, **shape))
        if not self._is_new or self._has_expert_adapters(policy):
            self._set_dropout(policy)
        self._corrections = freeze_a(policy.lm) if self.settings.freeze_a else {}
        if self.settings.peft.init_lora_weights == "loftq":
            layers = get_linear_lora_layers(policy.lm)
            self._unquantized = {name: layer.get_base_layer().weight.data for name, layer in layers.items()}

    def _has_expert_adapters(self, policy: Policy) -> bool:
        return are_expert_stacks(policy.adapter.active_peft_config.target_parameters or ())

    def _set_dropout(self, policy: Policy) -> None:
        if not self._has_expert_adapters(policy):
            policy.adapter.active_peft_config.lora_dropout = self.settings.dropout
        for module in policy.lm.modules():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout["default"] = nn.Dropout(self.settings.dropout)

    def initialise(self, policy: Policy) -> None:
        settings = self.settings
        if not self._is_new or (torch.distributed.is_initialized() and torch.distributed.get_rank()):
            return  # another rank gets the values of rank 0
        if settings.pissa or settings.dora:
            check_no_layer_is_zero(policy.lm, "method.pissa" if settings.pissa else "method.dora")
        if settings.pissa:
            pissa.init_from_svd(policy.lm, settings.pissa_iterations)
        if self._initial:
            assign_factors(policy.lm, self._initial.factors)
        if settings.peft.init_lora_weights == "loftq":
            init_from_quantization_error(policy.lm, self._unquantized)
            self._unquantized.clear()
        if settings.dora:
            init_dora_magnitudes(policy.lm)

    def plan(self, name: str, parameter: nn.Parameter) -> ParameterPlan:
        plan = replace(super().plan(name, parameter), subspace=self._corrections.get(name))
        ratio = self.settings.lr_ratio
        if ratio and ".lora_embedding_B." in name:
            return replace(plan, peak_rate=self.settings.embedding_lr)
        if ratio and (".lora_B." in name or parameter.ndim == 1):
            return replace(plan, lr_multiplier=LrMultiplier(ratio))
        return plan

    def _attach(self, policy: Policy, config: LoraConfig) -> None:
        attach_checked(policy, pissa.double_rank(config) if self.settings.has_fixed_halves else config)
        if self.settings.has_fixed_halves:
            pissa.split_factors(policy.lm)
