"""The `embed` stage."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.core.settings.stage import REFERENCE
from harness.core.stage import Stage
from harness.core.types import Example, Outputs, Terms, Tokens, Update, Wants
from harness.data.tokenization.embedding import split_into_texts
from harness.stages.embedding.losses import EmbeddedBatch, compute_batch_loss, truncate_embeddings
from harness.stages.embedding.metrics import MetricValues, compute_metrics
from harness.stages.embedding.settings import EmbeddingStageSettings


class EmbeddingStage(Stage):
    """Trains an embedding model. Each text runs as a separate example, and the loss sees the whole batch at once."""

    settings: EmbeddingStageSettings

    def objective(self, batch: Sequence[Example]) -> Update:
        guide = self._embed_with_guide(batch) if self._get_loss_name(batch) == "gist" else None
        terms = partial(self._compute_terms, batch, guide)
        return Update(split_into_texts(batch), terms, count=len(batch), coupled=True)

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> None:
        """Reports the loss of each batch, and then the metrics of all the batches together."""
        embedded = []
        examples: list[Example] = []
        for batch in batches:
            update = self.objective(batch)
            outputs = self.services.outputs(update.examples, update.wants)
            self.services.report(update.terms(update.examples, outputs))
            embedded.append(_split_by_column(outputs["embeddings"], batch).cpu())
            examples += batch
        if examples:
            metrics = self.services.once(lambda: self._compute_metrics(torch.cat(embedded, dim=1), examples))
            self.services.report({name: np.nanmean(values) for name, values in metrics.items()})
            self.services.record(examples, {name: values for name, values in metrics.items() if np.ndim(values)})

    def _compute_terms(
        self, batch: Sequence[Example], guide: Tensor | None, texts: Sequence[Example], outputs: Outputs
    ) -> Terms:
        embeddings = outputs["embeddings"]
        order = torch.from_numpy(np.argsort([text.fields["place"] for text in texts])).to(embeddings.device)
        columns = _split_by_column(embeddings[order], batch)
        embedded = EmbeddedBatch(columns, _rank_labels(batch).to(embeddings.device), guide)
        return {"loss": compute_batch_loss(self._get_loss_name(batch), embedded, self.settings).expand(len(batch))}

    def _get_loss_name(self, batch: Sequence[Example]) -> str:
        """All examples of a batch come from one source."""
        return self.settings.get_loss_name(batch[0].fields["source"], batch[0].fields["shape"])

    def _embed_with_guide(self, batch: Sequence[Example]) -> Tensor:
        texts = split_into_texts([_with_guide_tokens(each) if "guide" in each.fields else each for each in batch])
        return _split_by_column(self.services.outputs(texts, Wants(), REFERENCE)["embeddings"], batch)

    def _compute_metrics(self, columns: Tensor, examples: Sequence[Example]) -> MetricValues:
        metrics = compute_metrics(columns, examples, self.settings.similarity)
        for width in set(self.settings.matryoshka_dims) - {columns.shape[-1]}:
            truncated = compute_metrics(truncate_embeddings(columns, width), examples, self.settings.similarity)
            metrics |= {f"{name}_dim{width}": value for name, value in truncated.items()}
        return dict(sorted(metrics.items()))


def _split_by_column(embeddings: Tensor, batch: Sequence[Example]) -> Tensor:
    """Reshapes (texts, width) to (columns, examples, width)."""
    return embeddings.unflatten(0, (len(batch), -1)).transpose(0, 1)


def _rank_labels(batch: Sequence[Example]) -> Tensor:
    """Replaces each score or class by its rank, which is all that any loss reads from it."""
    return torch.from_numpy(np.unique([example.fields["label"] or 0 for example in batch], return_inverse=True)[1])


def _with_guide_tokens(example: Example) -> Example:
    """Returns the example as the guide model tokenizes it, on the guide's default route."""
    guide_tokens = example.fields["guide"]
    sequences = tuple(Tokens(np.array(ids), np.arange(len(ids)) >= skipped) for ids, skipped in guide_tokens)
    return Example(sequences, {"routes": [None] * len(sequences)})
