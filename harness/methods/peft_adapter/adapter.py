"""The method that trains one of PEFT's weight adapters, with PEFT's own layers."""

import copy
import logging

import torch
from peft import PeftConfig

from harness.core.errors import CannotPlanError, UserError
from harness.core.method import Course, Method
from harness.methods.adapter_targets import attach_checked, check_can_take_adapter
from harness.methods.parameter_budget import choose_size
from harness.methods.peft_adapter.config import make_adapter_config
from harness.methods.peft_adapter.settings import PeftSettings
from harness.methods.settings import ALL
from harness.models.adapters.peft_types import SUPPORTED_TYPES
from harness.models.adapters.untrained_tokens import find_untrained_template_rows
from harness.models.introspection import has_fused_experts
from harness.models.policy import Policy

log = logging.getLogger(__name__)

OWN_DEFAULTS = {"miss": {"r": 16}}
"""The options whose default is not PEFT's. MiSS then trains as many parameters as LoRA does by default."""
SEEDED_BY_DEFAULT = ("shira", "paca")
"""These types choose random entries, which a checkpoint could not find again without a seed in the config."""


class PeftAdapter(Method[Policy]):
    """The method that attaches the adapter that `method.type` names, and saves it in PEFT's format."""

    settings: PeftSettings

    def check(self, meta_model: Policy) -> None:
        check_can_take_adapter(meta_model)
        self._choose_size(meta_model)
        config = self.make_config(meta_model)
        if self.settings.type not in SUPPORTED_TYPES:
            log.warning("method.type=%s has not been tested here. Check it with `harness verify`.", self.settings.type)
        elif not self.settings.facts.reads_weights:
            attach_checked(meta_model.with_lm(copy.deepcopy(meta_model.lm)), config)
        if has_fused_experts(meta_model.lm) and ALL in self.settings.target:
            log.info("method.target=all skips this model's experts: they are fused tensors, not linear layers.")

    def follow(self, course: Course, meta_model: Policy) -> None:
        self._choose_size(meta_model)

    def _choose_size(self, meta_model: Policy) -> None:
        """Replaces `trainable` in the settings by the size that comes nearest to it."""
        settings = self.settings

        def attach(policy: Policy, size: int) -> None:
            trial = copy.copy(self)
            trial.settings = settings.with_size(size)
            attach_checked(policy, trial.make_config(policy))

        if settings.trainable:
            name = f"method.options.{settings.facts.size_option}"
            self.settings = settings.with_size(choose_size(meta_model, attach, settings.trainable, name))

    def make_config(self, policy: Policy) -> PeftConfig:
        defaults: dict[str, object] = {"progressbar": False, **OWN_DEFAULTS.get(str(self.settings.type), {})}
        if self.settings.type in SEEDED_BY_DEFAULT:
            defaults["random_seed"] = torch.initial_seed() % 2**31
        return make_adapter_config(self.settings, policy, defaults, required={})

    def adapt(self, policy: Policy) -> None:
        if self.settings.facts.reads_weights and next(policy.lm.parameters()).is_meta:
            raise CannotPlanError(
                f"method.type={self.settings.type} is built from the weights, so it cannot be planned."
            )
        config = self.make_config(policy)
        self._check_can_learn_to_stop(policy, config)
        attach_checked(policy, config)

    def _check_can_learn_to_stop(self, policy: Policy, config: PeftConfig) -> None:
        """Only LoRA's files can hold single rows of the embedding, so no other adapter can train untrained tokens."""
        if not self.settings.untrained_tokens:
            return
        adapted = {*config.target_modules, *(getattr(config, "modules_to_save", None) or ())}
        rows = find_untrained_template_rows(policy.lm, policy.template_tokens, adapted)
        if ids := sorted({index for indices in rows.values() for index in indices}):
            tokens = ", ".join(policy.tokenizer.convert_ids_to_tokens(ids))
            modules = ",".join(name.rpartition(".")[2] for name in rows)
            raise UserError(
                f"The base model never trained {tokens}, and {self.settings.type} cannot train single rows, so it "
                f"would not learn to stop. Set model.chat_template=plain or method.extra_modules=[{modules}]. "
                "method.untrained_tokens=false trains it as it is."
            )
