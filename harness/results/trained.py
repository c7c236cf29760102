"""A run's result or checkpoint, as the model that was trained. It needs none of the run's plug-ins."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import yaml

from harness.config.engines import DdpSettings
from harness.config.model import Quantization
from harness.data.layouts import Conversation
from harness.data.rendering import Renderer
from harness.data.templates import choose_template
from harness.engines.ddp import Ddp
from harness.engines.precision import PRECISIONS, Precision, choose_precision
from harness.engines.ranks import Ranks, claim_device
from harness.errors import UserError
from harness.models.loading import load_policy, load_skeleton, load_tokenizer
from harness.models.policy import Policy
from harness.models.quantizing import quantize
from harness.models.sources import Finder, ModelSource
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
        source = Finder(KEY, KEY, trust_remote_code, cache_root(None)).find(name, None, [])
        return cls(source, *_settings_and_record(Path(name).absolute()))

    @property
    def precision(self) -> Precision | None:
        return PRECISIONS[self.config["train"]["precision"]] if self.config else None

    @property
    def quantization(self) -> Quantization:
        return Quantization(**self.config.get("model", {}).get("quantization", {}))

    def on_host(self, spill: Spill = in_memory, *, quantizing_on: torch.device | None = None) -> Policy:
        """With its last adapter attached. Given a device, it is quantized as it was in training."""
        tokenizer = load_tokenizer(self.source)
        choose_template(tokenizer, None)
        policy = load_policy(load_skeleton(self.source, tokenizer), keep_last_adapter=True, spill=spill)
        if quantizing_on and self.precision:
            quantize(policy, self.quantization, self.precision.compute, quantizing_on, spill)
        generation = policy.lm.generation_config
        generation.eos_token_id = _end_tokens(tokenizer, generation.eos_token_id) or None
        return policy.eval()

    def on_device(self, device_type: str | None) -> Policy:
        """In the run's precision, unless this device would be slow at that."""
        device = claim_device(device_type, 0)
        policy = self.on_host(quantizing_on=device).requires_grad_(False)
        suits_device = choose_precision("auto", device)
        as_trained = self.precision if self.quantization.bits or self.precision == PRECISIONS["fp32"] else None
        Ddp(DdpSettings(name="ddp"), Ranks(device), as_trained or suits_device).prepare(policy, None, None)
        return policy


def _settings_and_record(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if (path / CHECKPOINT_MANIFEST).exists():
        manifest = read_manifest(path)
        return manifest["run"]["config"], manifest["run"] | {"step": manifest["step"]}
    run = RunFolder(path.parent if path == RunFolder(path.parent).model else path)
    if not run.holds_run():
        return {}, {}
    try:
        return dict(yaml.safe_load(run.config_file.read_bytes())), run.read_record()
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{run.config_file} cannot be read ({error}). Name one of the run's checkpoints.") from None


def _end_tokens(tokenizer: Any, known: int | list[int] | None) -> list[int]:
    """Also the token that the template ends a reply with, which a base model's settings do not know."""
    question, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}
    ids, supervised = Renderer(tokenizer, 4096).conversation(
        Conversation([question], ()), [reply], "last_reply", lambda _: None
    )
    last = [int(token) for token in ids[supervised][-1:] if token in tokenizer.added_tokens_decoder]
    tokens = [*(known if isinstance(known, list) else [known]), tokenizer.eos_token_id, *last]
    return [token for token in dict.fromkeys(tokens) if token is not None]
