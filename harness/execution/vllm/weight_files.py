"""The files through which the policy's weights reach a server."""

import shutil
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.engines.base import Engine
from harness.execution.vllm.process import LORA_RANKS
from harness.execution.vllm.session import ServedWeights
from harness.models.adapters.weight_deltas import has_adapter
from harness.models.io.serving import get_plain_lora_rank, is_base_unchanged, write_plain_lora, write_whole_model
from harness.storage.atomic import wrap_write_errors


class WeightFiles:
    """Writes a plain LoRA adapter as it is, and any other policy whole. Every rank must call `write`."""

    def __init__(self, engine: Engine, folder: Path, owner: str) -> None:
        self._engine = engine
        self._folder = folder
        self._owner = owner
        rank = get_plain_lora_rank(engine.policy)
        self.lora_rank = rank if rank and rank <= max(LORA_RANKS) else None
        self._first_model: Path | None = None

    def write(self) -> ServedWeights:
        policy = self._engine.policy
        write_model = partial(
            write_whole_model, policy, self._engine.gather_weights, dtype=self._engine.precision.compute
        )
        if self.lora_rank:
            if not self._first_model and not is_base_unchanged(policy):
                self._first_model = self._write_version(partial(write_model, merges=False))
            adapter = self._write_version(partial(write_plain_lora, policy, self._engine.gather_weights))
            return ServedWeights(self._first_model, adapter)
        if is_base_unchanged(policy) and not has_adapter(policy) and not policy.ever_trainable_names():
            return ServedWeights()
        model = self._write_version(partial(write_model, merges=True))
        self._first_model = self._first_model or model
        return ServedWeights(model)

    def remove_others(self, current: ServedWeights) -> None:
        """The server may have started from the first model, and read its tokenizer from there at any time."""
        for folder in set(self._folder.glob(f"{self._owner}-*")) - set(current):
            if folder == self._first_model:
                for file in folder.glob("*.safetensors"):
                    file.unlink()
            else:
                shutil.rmtree(folder, ignore_errors=True)

    def _write_version(self, write: Callable[[Path | None], None]) -> Path:
        """The server caches by name and by path, so every version has its own."""
        folder = self._folder / f"{self._owner}-{uuid.uuid4().hex[:12]}"
        with wrap_write_errors(folder):
            write(folder if self._engine.ranks.is_main else None)
        return folder
