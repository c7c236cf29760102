"""A run's result or checkpoint, as the model that was trained. It needs none of the run's plug-ins."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForSequenceClassification

from harness.config.engines import DdpSettings
from harness.config.model import Quantization
from harness.data.formats import choose_template
from harness.data.rendering import reply_ending
from harness.engines.ddp import Ddp
from harness.engines.precision import choose_precision
from harness.engines.ranks import Ranks, claim_device
from harness.errors import UserError
from harness.models.embedding.policy import EmbeddingPolicy
from harness.models.finding import Finder
from harness.models.loading import load_embedding_skeleton, load_policy, load_skeleton, load_tokenizer
from harness.models.policy import Policy
from harness.models.quantizing import quantize
from harness.models.sources import ModelSource
from harness.models.value_head import as_classifier, make_head, stored_head, with_own_padding
from harness.storage.cache import cache_root
from harness.storage.run_folder import CHECKPOINT_MANIFEST, RunFolder, read_manifest
from harness.storage.spilling import Spill, in_memory

KEY = "RUN"


@dataclass(frozen=True)
class Trained:
    source: ModelSource
    config: dict[str, Any]
    """The run's settings. Empty for a model that is no run's."""
    record: dict[str, Any]
    """Its `run.json`, or what a checkpoint holds of that."""

    @classmethod
    def open(cls, name: str, trust_remote_code: bool) -> Self:
        name = os.path.realpath(path) if os.path.isdir(path := os.path.expanduser(name)) else name  # noqa: PTH111, PTH112
        source = Finder(KEY, KEY, trust_remote_code, cache_root(None)).find(name, None, [])
        return cls(source, *_settings_and_record(Path(name).absolute()))

    @property
    def quantization(self) -> Quantization:
        return Quantization(**self._quantized_as.get("quantization", {}))

    @property
    def _quantized_as(self) -> dict[str, Any]:
        return (self.source.patches[-1].quantized_as if self.source.patches else None) or {}

    @property
    def is_reward_model(self) -> bool:
        head = stored_head(self.source)
        return head is not None and head.is_classifier

    def on_host(self, spill: Spill = in_memory, *, quantizing_on: torch.device | None = None) -> Policy:
        """With its last adapter attached. Given a device, it is quantized as it was in training."""
        self.source.fetch_weights()
        policy, head = load_policy(self._skeleton(), keep_last_adapter=True, spill=spill), stored_head(self.source)
        policy.value_head = make_head(policy.lm, head, bias=head.bias is not None) if head else None
        policy.quantized_as = self._quantized_as or None
        if quantizing_on and self._quantized_as:
            quantize(policy, self.quantization, getattr(torch, self._quantized_as["dtype"]), quantizing_on, spill)
        if generation := getattr(policy.lm, "generation_config", None):
            generation.eos_token_id = reply_ending(policy.tokenizer, generation.eos_token_id).tokens or None
        return policy.eval()

    def _skeleton(self) -> Policy:
        if self.source.embedding:
            return load_embedding_skeleton(self.source)
        tokenizer, only_scores = load_tokenizer(self.source), self.is_reward_model
        choose_template(tokenizer, None, sees=self.source.sees)
        tokenizer = with_own_padding(tokenizer) if only_scores else tokenizer
        return load_skeleton(self.source, tokenizer, only_scores=only_scores)

    def on_device(self, device_type: str | None) -> Policy:
        """In fp32 if it trained so, and otherwise in the precision that suits the device."""
        try:
            device = claim_device(device_type, 0)
        except UserError as error:
            raise UserError(str(error).replace("engine.device=", "The device ")) from None
        policy = self.on_host(quantizing_on=device).requires_grad_(False)
        was_fp32 = self.config.get("train", {}).get("precision") == "fp32"
        precision = choose_precision("fp32" if was_fp32 else "auto", device)
        if self._quantized_as:
            precision = replace(precision, compute=getattr(torch, self._quantized_as["dtype"]))
        Ddp(DdpSettings(name="ddp"), Ranks(device), precision).prepare(policy, None, None)
        return policy


def _settings_and_record(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if (path / CHECKPOINT_MANIFEST).exists():
        manifest = read_manifest(path)
        return manifest["run"]["config"], manifest["run"] | {"step": manifest["step"]}
    run = RunFolder(path.parent if path == RunFolder(path.parent).model else path)
    return (run.read_config(), run.read_record()) if run.holds_run() else ({}, {})


def plain_model(policy: Policy) -> Any:
    """The language model, in PEFT's wrapper if it has an adapter; for a reward model, the classifier."""
    if isinstance(policy, EmbeddingPolicy):
        return policy.plain()
    if not policy.only_scores:
        return policy.adapter or policy.lm
    with init_empty_weights():
        model = AutoModelForSequenceClassification.from_config(as_classifier(policy.lm.config, policy.tokenizer))
    setattr(model, model.base_model_prefix, policy.lm.base_model)
    model.score.weight = policy.value_head.weight
    return model.eval()
