"""Low-rank adapters, through PEFT."""

import logging
from collections.abc import Iterator
from typing import Any

from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from harness.config.methods import LoraSettings, saved_shape
from harness.contracts import Method
from harness.errors import UserError, first_line, not_one_of
from harness.models.patches import attach_adapter
from harness.models.policy import Policy

log = logging.getLogger(__name__)

LINEAR = (nn.Linear, Conv1D)


class Lora(Method):
    settings: LoraSettings

    def check(self, skeleton: Policy) -> None:
        if self.settings.continues_adapter and (saved := skeleton.source.last_adapter_config):
            self._check_continuation(saved, skeleton)
            return
        self._config(skeleton)
        fused = any(parameter.ndim > 2 and "expert" in name for name, parameter in skeleton.named_parameters())
        if fused and "all" in self.settings.target:
            log.info("method.target=all skips this model's experts: they are fused tensors, not linear layers.")

    def adapt(self, policy: Policy) -> None:
        if not policy.adapter:
            try:
                attach_adapter(policy, self._config(policy))
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"method.target, method.extra_modules: PEFT refuses them: {first_line(error)}"
                ) from None
            return
        policy.adapter.active_peft_config.lora_dropout = self.settings.dropout
        for module in policy.lm.modules():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout["default"] = nn.Dropout(self.settings.dropout)

    def _config(self, policy: Policy) -> LoraConfig:
        modules = dict(policy.lm.named_modules())
        whole = _matching("method.extra_modules", self.settings.extra_modules, _with_parameters(modules))
        targets = [name for name in self._targets(policy) if not any(_is_within(name, other) for other in whole)]
        if not targets:
            raise UserError("method.target leaves no layer to adapt. Name one outside method.extra_modules.")
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=self.settings.rank,
            lora_alpha=self.settings.alpha,
            lora_dropout=self.settings.dropout,
            bias=self.settings.bias,
            target_modules=targets,
            modules_to_save=whole or None,
            fan_in_fan_out=any(isinstance(modules[name], Conv1D) for name in targets),
        )

    def _targets(self, policy: Policy) -> list[str]:
        adaptable = {name: m for name, m in policy.lm.named_modules() if isinstance(m, (*LINEAR, nn.Embedding))}
        named = _matching("method.target", [item for item in self.settings.target if item != "all"], adaptable)
        if "all" not in self.settings.target:
            return named
        linear = set(_ordinary_linear_layers(policy.lm.get_decoder())) - {policy.lm.get_output_embeddings()}
        return [name for name, module in adaptable.items() if name in named or module in linear]

    def _check_continuation(self, saved: dict[str, Any], skeleton: Policy) -> None:
        """A continued adapter keeps its shape, so a setting that asks for another is a mistake."""
        shape, modules = saved_shape(saved), dict(skeleton.lm.named_modules())
        clashes = [key for key, value in shape.items() if getattr(self.settings, key) != value]
        if "target" in clashes and self._config(skeleton).target_modules == set(_ending(shape["target"], modules)):
            clashes.remove("target")
        if "extra_modules" in clashes and _ending(self.settings.extra_modules, modules) == _ending(
            shape["extra_modules"], modules
        ):
            clashes.remove("extra_modules")
        if clashes:
            raise UserError(
                f"method.{clashes[0]} differs from that of the adapter being continued. Remove it, or set "
                "method.new_adapter=true to merge that adapter and start another."
            )
        log.info(
            "The adapter goes on training with its own rank (%s), alpha (%s) and targets.",
            saved["r"],
            saved["lora_alpha"],
        )


def _ordinary_linear_layers(root: nn.Module) -> Iterator[nn.Module]:
    """Not routers, which return more than a product, nor the layer whose weight Mamba's kernel reads directly."""
    for parent in root.modules():
        for name, child in parent.named_children():
            is_special = "Router" in type(child).__name__ or (name == "out_proj" and "Mixer" in type(parent).__name__)
            if isinstance(child, LINEAR) and not is_special:
                yield child


def _matching(key: str, suffixes: list[str], modules: dict[str, nn.Module]) -> list[str]:
    for suffix in suffixes:
        if not _ending([suffix], modules):
            endings = {name.rpartition(".")[2] for name in modules}
            raise UserError(not_one_of(key, suffix, [ending for ending in endings if not ending.isdigit()]))
    return _ending(suffixes, modules)


def _ending(suffixes: list[str] | None, modules: dict[str, nn.Module]) -> list[str]:
    """By whole parts of the name: `norm` is not `input_layernorm`."""
    endings = tuple(f".{suffix}" for suffix in suffixes or ())
    return [name for name in modules if f".{name}".endswith(endings)]


def _with_parameters(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    return {name: module for name, module in modules.items() if name and any(True for _ in module.parameters())}


def _is_within(name: str, ancestor: str) -> bool:
    return f"{name}.".startswith(f"{ancestor}.")
