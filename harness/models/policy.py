"""The root module. Everything that has weights is called through its `forward`, so engines see it all."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.config.optim import Role
from harness.contracts import Phase
from harness.models.attention import PACKED_ATTENTION
from harness.models.batches import Batch, PackedBatch, PaddedBatch
from harness.models.head import chunked_log_probs, log_probs_of
from harness.models.routing import balancing_losses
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
        self.needs_own_base = False
        """The weights under the adapter exist nowhere else."""
        self.new_token_ids: list[int] = []
        """Those that this run adds."""
        self.phase: Phase | None = None
        self._resting: frozenset[str] = frozenset()
        self.reports_router_loss = False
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

    def tuned_names(self) -> list[str]:
        """Of the parameters that train now, or in another phase."""
        return [name for name, tensor in self.named_parameters() if tensor.requires_grad or name in self._resting]

    def enter(self, phase: Phase | None) -> None:
        self.phase = phase
        if phase:
            tuned = self.tuned_names()
            self._resting = frozenset(tuned) - phase.trains
            for name in tuned:
                self.get_parameter(name).requires_grad_(name in phase.trains)

    def trainable_with_roles(self) -> list[tuple[str, nn.Parameter, Role]]:
        roles: dict[nn.Parameter, Role] = dict.fromkeys(self.lm.get_output_embeddings().parameters(), "head")
        for module in (self.lm.get_input_embeddings(), *(m for m in self.modules() if isinstance(m, nn.Embedding))):
            roles |= dict.fromkeys(module.parameters(), "embedding")
        return [
            (name, parameter, roles.get(parameter, "matrix" if parameter.ndim == 2 else "other"))
            for name, parameter in self.trainable_parameters()
        ]

    def blocks(self) -> list[nn.Module]:
        """The repeated layers, which sharded engines take one at a time."""
        kinds = set(self.lm._no_split_modules or ())
        stacks = [module for module in self.lm.modules() if isinstance(module, nn.ModuleList)]
        declared = [layer for stack in stacks for layer in stack if type(layer).__name__ in kinds]
        return declared or list(max(stacks, key=lambda stack: len(list(stack.parameters())), default=()))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """See `harness.contracts.Outputs`."""
        options = {"use_cache": False} | ({"output_router_logits": True} if self.reports_router_loss else {})
        log_probs, raw = (
            self._packed(batch, options) if isinstance(batch, PackedBatch) else self._padded(batch, options)
        )
        counts = batch.targets.counts
        # Preference losses subtract sums of thousands of terms, which fp32 would blur.
        sums = log_probs.new_zeros(len(counts), dtype=torch.float64)
        sums = sums.index_add(0, batch.targets.sequences, log_probs.double())
        outputs = {"token_log_probs": log_probs, "log_probs": sums, "target_counts": counts}
        if self.reports_router_loss:
            outputs["router_loss"] = balancing_losses(
                raw.router_logits, batch.targets.places, self.config.num_experts_per_tok
            )
        return outputs

    def _packed(self, batch: PackedBatch, options: dict[str, bool]) -> tuple[Tensor, Any]:
        self.config._attn_implementation = PACKED_ATTENTION
        raw = self.lm.base_model(
            input_ids=batch.input_ids,
            position_ids=batch.position_ids,
            # With no mask, transformers would search the positions for rows, and wait for the device.
            attention_mask=torch.ones_like(batch.input_ids),
            segments=batch.segments,
            **options,
        )
        hidden = raw.last_hidden_state[0].index_select(0, batch.targets.positions)
        head = self.lm.get_output_embeddings()
        return chunked_log_probs(head, self.config, hidden, batch.targets.ids, self.agree_on_count), raw

    def _padded(self, batch: PaddedBatch, options: dict[str, bool]) -> tuple[Tensor, Any]:
        raw = self.unpacked()(input_ids=batch.input_ids, attention_mask=batch.attention_mask, **options)
        return log_probs_of(raw.logits.flatten(0, 1).index_select(0, batch.targets.positions), batch.targets.ids), raw

    def unpacked(self) -> Any:
        """`lm`, with its own attention, for calls that pass no segments."""
        self.config._attn_implementation = self._plain_attention
        return self.lm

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
