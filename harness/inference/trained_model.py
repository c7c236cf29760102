"""Loading a run's result or checkpoint. Only an adapter in a method's own format needs the run's plug-in."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoModelForSequenceClassification

from harness.core.errors import UserError
from harness.data.chat.templates.selection import choose_template
from harness.distributed.context import DistContext
from harness.distributed.devices import select_device
from harness.engines.ddp import DdpEngine
from harness.engines.precision import Precision, choose_precision
from harness.engines.settings import DdpSettings
from harness.inference.cpu_runner import make_cpu_runner
from harness.models.adapters.quantization import quantize
from harness.models.embedding.policy import EmbeddingPolicy
from harness.models.heads.value_head import (
    make_value_head,
    read_stored_head,
    to_classifier_config,
    with_distinct_pad_token,
)
from harness.models.io.loader import load_embedding_meta_model, load_meta_model, load_policy, load_tokenizer
from harness.models.io.records import QuantizationRecord
from harness.models.io.resolver import ModelResolver
from harness.models.io.results.history import TrainingHistory, read_history
from harness.models.io.results.integrity import find_final_checkpoint
from harness.models.io.results.probe import OutputProbe, ProbeRunner
from harness.models.io.sources import ModelSource
from harness.models.policy import Policy
from harness.models.settings import QuantizationSettings
from harness.settings.plugins import import_entry_points, import_files, list_plugin_files
from harness.storage.cache import get_cache_root
from harness.storage.mmap_offload import Offloader, keep_in_memory
from harness.storage.result_manifest import RESULT_MANIFEST, find_run_model_damage, read_result_manifest
from harness.storage.run_folder import CHECKPOINT_MANIFEST, JsonObject, RunFolder, read_checkpoint_manifest
from harness.training.saving.final_model import make_probe_runner, set_stop_tokens

log = logging.getLogger(__name__)

KEY = "RUN"


@dataclass(frozen=True)
class TrainedModel:
    """A saved model whose files have been found, with what its run recorded about it."""

    source: ModelSource
    config: JsonObject
    """The run's settings. Empty for a model that does not belong to a run."""
    record: JsonObject
    """The run's `run.json`, or the part of it that a checkpoint holds."""
    probe: OutputProbe | None
    """The model's outputs before it was saved. Checkpoints and models from other tools have none."""
    precision: str | None
    """The precision that it was trained in, if that is known."""

    @classmethod
    def open(
        cls, name: str, trust_remote_code: bool, bases: Sequence[str] = (), config_dirs: Sequence[Path] = ()
    ) -> Self:
        """Finds a model's files. `bases` may stand for base models that have moved, and `config_dirs` hold plug-ins."""
        _import_plugins(config_dirs)
        path = os.path.expanduser(name)  # noqa: PTH111
        if os.path.isdir(path):  # noqa: PTH112
            name = os.path.realpath(path)
        resolver = ModelResolver(KEY, KEY, trust_remote_code, get_cache_root(None)).with_bases(bases)
        source = resolver.find(_find_intact_weights(name), None, [])
        if any(delta.custom_config for delta in source.deltas):
            import_entry_points()
        config, record = _read_config_and_record(Path(name).absolute())
        manifest = read_result_manifest(source.repositories[-1].folder)
        if manifest:
            return cls(source, config, record, OutputProbe(**manifest.probe), manifest.precision)
        return cls(source, config, record, None, config.get("train", {}).get("precision"))

    @property
    def history(self) -> TrainingHistory:
        return read_history(self.source, get_cache_root(None))

    def compare(self, policy: Policy, runner: ProbeRunner) -> OutputProbe:
        """Probes the loaded policy, and raises `UserError` unless it gives the recorded outputs."""
        found = OutputProbe.take(policy, runner, self.probe.rows if self.probe else None)
        if self.probe and not self.probe.agrees_with(found):
            folder = self.source.repositories[-1].folder
            raise UserError(
                f"{folder} does not load as the model that was trained: on a probe, its outputs differ from those "
                f"recorded by {self.probe.mean_difference(found):.1e} on average. Its base model or its config has "
                "changed, or a plug-in changed the model in a way that no file holds. "
                f"To use it as it is, delete its {RESULT_MANIFEST}."
            )
        return found

    def load_checked(self, offload: Offloader = keep_in_memory) -> tuple[Policy, OutputProbe]:
        """Returns the model on the CPU as it was in training, with its probe, after comparing that with the record."""
        # On a GPU if there is one, as in training: the CPU's kernel may round a weight to another code.
        policy = self.load_on_cpu(offload, quantizing_on=select_device(None, 0))
        return policy, self.compare(policy, make_cpu_runner(policy))

    @property
    def quantization(self) -> QuantizationSettings:
        """How the base model was quantized during training."""
        if not self._quantized_as:
            return QuantizationSettings()
        return QuantizationSettings(**{"experts": False, **self._quantized_as["quantization"]})  # format 1 lacks it

    @property
    def _quantized_as(self) -> QuantizationRecord | None:
        return self.source.deltas[-1].quantized_as if self.source.deltas else None

    @property
    def is_reward_model(self) -> bool:
        head = read_stored_head(self.source)
        return head is not None and head.is_classifier

    def load_on_cpu(self, offload: Offloader = keep_in_memory, *, quantizing_on: torch.device | None = None) -> Policy:
        """Returns the model with its last adapter attached. Given a device, it is quantized there as in training."""
        self.source.fetch_weights()
        policy = load_policy(self.load_meta_model(), keep_last_adapter=True, offload=offload)
        if head := read_stored_head(self.source):
            policy.add_head(make_value_head(policy.lm, head, bias=head.bias is not None))
        policy.save_info.quantized_as = self._quantized_as
        if quantizing_on and self._quantized_as:
            quantize(policy, self.quantization, getattr(torch, self._quantized_as["dtype"]), quantizing_on, offload)
        set_stop_tokens(policy)
        return policy.eval()

    def choose_precision(self, device: torch.device, name: str = "auto") -> Precision:
        """Resolves `auto` to fp32 if the model was trained in that, and otherwise to the device's best precision."""
        precision = choose_precision("fp32" if name == "auto" and self.precision == "fp32" else name, device)
        if self._quantized_as:
            return replace(precision, compute=getattr(torch, self._quantized_as["dtype"]))
        return precision

    def load_meta_model(self) -> Policy:
        """Returns the model without its weights."""
        if self.source.embedding:
            return load_embedding_meta_model(self.source)
        tokenizer = load_tokenizer(self.source)
        is_reward_model = self.is_reward_model
        choose_template(tokenizer, None, is_vlm=self.source.is_vlm)
        tokenizer = with_distinct_pad_token(tokenizer) if is_reward_model else tokenizer
        return load_meta_model(self.source, tokenizer, is_reward_model=is_reward_model)

    def load_on_device(self, device_type: str | None) -> Policy:
        """Returns the model in fp32 if it was trained in fp32, and otherwise in the device's best precision."""
        try:
            device = select_device(device_type, 0)
        except UserError as error:
            raise UserError(str(error).replace("engine.device=", "The device ")) from None
        policy = self.load_on_cpu(quantizing_on=device).requires_grad_(False)
        engine = DdpEngine(DdpSettings(name="ddp"), DistContext(device), self.choose_precision(device))
        engine.prepare(policy, None, None)
        if self.probe:
            self.compare(policy, make_probe_runner(engine))
        return policy


def _import_plugins(config_dirs: Sequence[Path]) -> None:
    for folder in config_dirs:
        if not folder.is_dir():
            raise UserError(f"--config-dir {folder} is not a folder. Name the one that has the plug-in in method/.")
        import_files(list_plugin_files(folder))


def _find_intact_weights(name: str) -> str:
    """Returns `name` or, for a run whose `model/` is damaged or gone, the checkpoint that has the same weights."""
    run = RunFolder(Path(name))
    checkpoint = find_final_checkpoint(run) if run.holds_run() else None
    damage = checkpoint and find_run_model_damage(run, get_cache_root(None))
    if not damage:
        return name
    log.warning("%s is damaged (%s), so %s is read in its place.", run.model, damage, checkpoint)
    return str(checkpoint)


def _read_config_and_record(path: Path) -> tuple[JsonObject, JsonObject]:
    if (path / CHECKPOINT_MANIFEST).exists():
        manifest = read_checkpoint_manifest(path)
        return manifest["run"]["config"], manifest["run"] | {"step": manifest["step"]}
    run = RunFolder(path.parent if path == RunFolder(path.parent).model else path)
    return (run.read_config(), run.read_record()) if run.holds_run() else ({}, {})


def unwrap_model(policy: Policy) -> nn.Module:
    """Returns the model for other libraries: a PEFT or transformers model, or a `SentenceTransformer`."""
    if isinstance(policy, EmbeddingPolicy):
        return policy.to_sentence_transformer()
    if not policy.is_reward_model:
        return policy.adapter or policy.lm
    with init_empty_weights():
        model = AutoModelForSequenceClassification.from_config(to_classifier_config(policy.lm.config, policy.tokenizer))
    setattr(model, model.base_model_prefix, policy.lm.base_model)
    assert policy.value_head
    model.score.weight = policy.value_head.weight
    return model.eval()
