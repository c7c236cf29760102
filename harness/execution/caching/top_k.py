"""A teacher's likeliest tokens, computed once before training and shared among runs. It is then not in memory."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from harness.core.errors import RunError, UserError
from harness.core.requirements import TopKSpec
from harness.core.types import AuxStates, Example, Logits, Outputs, Wants
from harness.data.tokenization.context import add_context
from harness.distributed.context import DistContext
from harness.execution.caching.layout import FixedLayout
from harness.execution.caching.token_store import TokenStore
from harness.execution.executor import Executor
from harness.models.heads.top_k import StoredLogits, TopK, select_top_k
from harness.models.packing.collate import Collator, PackedCollator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TopKCache:
    """An auxiliary model of which only the likeliest tokens at the run's own examples are known."""

    spec: TopKSpec
    vocab_size: int
    """The number of entries that the heads of the model and of the policy have in common."""
    store: TokenStore
    ranks: DistContext

    @property
    def collator(self) -> Collator:
        """Stored results suit any micro-batch."""
        return PackedCollator()

    @classmethod
    def open(cls, spec: TopKSpec, vocab_size: int, key: str, cache: Path, ranks: DistContext) -> "TopKCache":
        """`key` must be a hash of all that decides the model's outputs."""
        store = TokenStore(cache / "top_k" / key[:32], cache, ranks, lambda example: example.target_count)
        return cls(spec, vocab_size, store, ranks)

    def fill(
        self,
        layout: FixedLayout,
        collator: Collator,
        use_model: Callable[[], AbstractContextManager[Executor]],
        check_stop: Callable[[], None],
    ) -> None:
        """Computes what is not cached yet. The model is loaded only if there is any."""
        selected = layout.select(self._as_seen)

        def micro_batches() -> Iterator[Sequence[Example]]:
            return selected.iterate(collator, self.ranks.device)

        self.store.index(micro_batches())
        if self.store.find_missing():
            log.info("Computing the teacher's %d likeliest tokens. Other runs will find them cached.", self.spec.k)
            with use_model() as executor:
                self.store.fill(micro_batches, partial(self._compute, executor), check_stop)

    def _as_seen(self, example: Example) -> Example | None:
        return Example(add_context(example)) if self.spec.source in (None, example.source) else None

    def _compute(self, executor: Executor, examples: Sequence[Example]) -> dict[str, Tensor]:
        def keep_top_k(logits: Logits, aux: Mapping[str, Logits], targets: Tensor) -> dict[str, Tensor]:
            ids, log_probs = select_top_k(logits.truncate(self.vocab_size), self.spec.k)
            return {"top_ids": ids.int(), "top_log_probs": log_probs}

        outputs = executor.run_micro_batch(
            examples, Wants(temperature=self.spec.temperature, token_metrics=[keep_top_k])
        )
        # Beside logits that were computed in half precision, fp16 rounds nothing that matters.
        dtype = torch.float32 if executor.engine.precision.compute == torch.float32 else torch.float16
        log_probs = outputs["top_log_probs"].clamp(min=torch.finfo(dtype).min).to(dtype)
        return {"top_ids": outputs["top_ids"], "top_log_probs": log_probs}

    def outputs(self, examples: Sequence[Example], wants: Wants) -> Outputs:
        raise UserError("An auxiliary model with reads='top_k' is not in memory. Only token functions can read it.")

    def compute_states(self, micro_batch: Sequence[Example]) -> AuxStates:
        """Returns the ids and the log-probabilities side by side. fp32 holds an id of up to 2^24 exactly."""
        if not micro_batch:  # it has no weight in the loss
            return AuxStates(torch.zeros(1, 3, device=self.ranks.device), self._to_logits)
        rows = self.store.read(micro_batch)
        if rows is None:
            raise RunError(f"{self.store.folder} lacks an example, or was deleted meanwhile. Run the command again.")
        states = torch.cat([rows["top_ids"].float(), rows["top_log_probs"].float()], dim=1)
        states = states.pin_memory() if self.ranks.device.type == "cuda" else states
        return AuxStates(states.to(self.ranks.device, non_blocking=True), self._to_logits)

    def _to_logits(self, states: Tensor) -> Logits:
        ids, log_probs = states.tensor_split([states.shape[1] // 2], dim=1)
        return StoredLogits(TopK(ids.long(), log_probs.log_softmax(dim=1)), self.vocab_size)
