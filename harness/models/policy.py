"""The root module. Everything that has weights is called through its `forward`, so engines see it all."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.models.attention import PACKED_ATTENTION
from harness.models.batches import Batch, PackedBatch, PaddedBatch
from harness.models.head import chunked_log_probs, log_probs_of
from harness.models.sources import ModelSource, Patch

NOISE_SETTING = re.compile(r".*(dropout|pdrop|layerdrop|jitter_noise).*")


class Policy(nn.Module):
    def __init__(self, lm: Any, tokenizer: Any, source: ModelSource) -> None:
        super().__init__()
        self.lm = lm
        self.tokenizer = tokenizer
        self.source = source
        self.merged: list[Patch] = []
        """What has been merged into the base weights."""
        self.adapter: Any = None
        """PEFT's wrapper around `lm`, while an adapter is attached."""
        self.agree_on_count: Callable[[int], int] = lambda count: count
        """For an engine on which every rank must call each module equally often: the most that any rank needs."""
        self._plain_attention = self.config._attn_implementation

    def __setattr__(self, name: str, value: Any) -> None:
        # As a child module, the wrapper would give every parameter a second name.
        (object.__setattr__ if name == "adapter" else nn.Module.__setattr__)(self, name, value)

    @property
    def config(self) -> Any:
        return self.lm.config.get_text_config()

    def trainable_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad]

    def blocks(self) -> list[nn.Module]:
        """The repeated layers, which sharded engines take one at a time."""
        kinds = set(self.lm._no_split_modules or ())
        stacks = [module for module in self.lm.modules() if isinstance(module, nn.ModuleList)]
        declared = [layer for stack in stacks for layer in stack if type(layer).__name__ in kinds]
        return declared or list(max(stacks, key=lambda stack: len(list(stack.parameters())), default=()))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """See `harness.contracts.Outputs`."""
        log_probs = self._packed(batch) if isinstance(batch, PackedBatch) else self._padded(batch)
        counts = batch.targets.counts
        # Preference losses subtract sums of thousands of terms, which fp32 would blur.
        sums = log_probs.new_zeros(len(counts), dtype=torch.float64)
        sums = sums.index_add(0, batch.targets.sequences, log_probs.double())
        return {"token_log_probs": log_probs, "log_probs": sums, "target_counts": counts}

    def _packed(self, batch: PackedBatch) -> Tensor:
        self.config._attn_implementation = PACKED_ATTENTION
        hidden = self.lm.base_model(
            input_ids=batch.input_ids,
            position_ids=batch.position_ids,
            # With no mask, transformers would search the positions for rows, and wait for the device.
            attention_mask=torch.ones_like(batch.input_ids),
            segments=batch.segments,
            use_cache=False,
        ).last_hidden_state
        hidden = hidden[0].index_select(0, batch.targets.positions)
        head = self.lm.get_output_embeddings()
        return chunked_log_probs(head, self.config, hidden, batch.targets.ids, self.agree_on_count)

    def _padded(self, batch: PaddedBatch) -> Tensor:
        self.config._attn_implementation = self._plain_attention
        logits = self.lm(input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False).logits
        return log_probs_of(logits.flatten(0, 1).index_select(0, batch.targets.positions), batch.targets.ids)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """By zeroing it: `.eval()` would also turn off gradient checkpointing."""
        rates: list[tuple[Any, str, float]] = [
            (module, "p", module.p) for module in self.modules() if isinstance(module, nn.Dropout)
        ]
        rates += [
            (owner, name, value)
            for owner in (*self.modules(), self.config)
            for name, value in vars(owner).items()
            if isinstance(value, float) and NOISE_SETTING.fullmatch(name)
        ]
        for owner, name, _ in rates:
            setattr(owner, name, 0.0)
        try:
            yield
        finally:
            for owner, name, value in rates:
                setattr(owner, name, value)
