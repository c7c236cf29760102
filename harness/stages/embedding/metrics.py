"""Retrieval, similarity and classification metrics over a source's validation or test examples.

They are defined as in the evaluators of sentence-transformers. Those embed the texts themselves, in one process,
whereas these reuse the embeddings that the loss was computed on.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional

from harness.core.types import Example

TOP_K = 10
SCORES_PER_CHUNK = 2**24


MetricValues = dict[str, float | np.ndarray]
"""A metric is one number, or an array with a value for each example, in which NaN means that it has none."""


def compute_metrics(columns: Tensor, examples: Sequence[Example], similarity: str) -> MetricValues:
    """Returns the metrics that suit the examples. `columns` holds their embeddings, as (columns, examples, width)."""
    if similarity == "cosine":
        columns = functional.normalize(columns, dim=-1)
    shape = examples[0].fields["shape"]
    labels = [example.fields["label"] for example in examples]
    if shape == "scored":
        return _correlation_metrics((columns[0] * columns[1]).sum(dim=-1).numpy(), np.array(labels))
    if shape == "classes":
        return _neighbour_metrics(columns[0], labels)
    metrics = _retrieval_metrics(columns, [example.fields["texts"] for example in examples])
    if len(columns) > 2:
        similarities = (columns[:1] * columns[1:]).sum(dim=-1)
        metrics["triplet_accuracy"] = (similarities[0] > similarities[1:]).double().mean(dim=0).numpy()
    return metrics


def _correlation_metrics(predicted: np.ndarray, scores: np.ndarray) -> MetricValues:
    """Returns no metric where either side is constant, since a correlation is then undefined."""
    if not (np.ptp(scores) > 0 and np.ptp(predicted) > 0):
        return {}
    return {"spearman": stats.spearmanr(scores, predicted)[0], "pearson": float(stats.pearsonr(scores, predicted)[0])}


def _neighbour_metrics(embeddings: Tensor, labels: Sequence[str]) -> MetricValues:
    """Measures how often the nearest other text has the same label."""
    if len(labels) < 2:
        return {}
    matches = []
    for index, found in enumerate(_search(embeddings, embeddings, 2)):
        nearest = next(other for other in found if other != index)
        matches.append(labels[index] == labels[nearest])
    return {"neighbour_accuracy": np.array(matches, dtype=float)}


def _retrieval_metrics(columns: Tensor, texts: Sequence[Sequence[str]]) -> MetricValues:
    """Each distinct anchor searches for its positives among all distinct positives and negatives."""
    anchors = {}
    documents: dict[str, Tensor] = {}
    relevant = defaultdict(set)
    for index, (anchor, *others) in enumerate(texts):
        anchors[anchor] = columns[0, index]
        documents |= {text: columns[column, index] for column, text in enumerate(others, start=1)}
        relevant[anchor].add(others[0])
    document_texts = list(documents)
    rankings = _search(torch.stack(list(anchors.values())), torch.stack(list(documents.values())), TOP_K)
    hits = np.array(
        [
            [document_texts[index] in relevant[anchor] for index in ranking]
            for anchor, ranking in zip(anchors, rankings, strict=True)
        ]
    )
    counts = np.array([len(relevant[anchor]) for anchor in anchors])
    ranks = 1 + np.arange(hits.shape[1])
    gains = 1 / np.log2(1 + ranks)
    per_anchor = {
        f"ndcg@{TOP_K}": hits @ gains / gains.cumsum()[counts.clip(max=TOP_K) - 1],
        f"mrr@{TOP_K}": (hits / ranks).max(axis=1),
        "recall@1": hits[:, 0] / counts,
        f"recall@{TOP_K}": hits.sum(axis=1) / counts,
    }
    # An anchor's value goes to the last example that has it.
    positions = list({anchor: index for index, (anchor, *_) in enumerate(texts)}.values())
    metrics: MetricValues = {}
    for name, values in per_anchor.items():
        metrics[name] = per_example = np.full(len(texts), np.nan)
        per_example[positions] = values
    return metrics


def _search(queries: Tensor, documents: Tensor, top_k: int) -> list[list[int]]:
    """Returns, for each query, the indices of the documents with the highest dot products, best first."""
    rankings = []
    for chunk in queries.split(max(1, SCORES_PER_CHUNK // len(documents))):
        rankings += (chunk @ documents.T).topk(min(top_k, len(documents))).indices.tolist()
    return rankings
