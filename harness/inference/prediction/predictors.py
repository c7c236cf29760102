"""What each kind of model adds to a row: completions, scores or an embedding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from harness.core.requirements import RowView
from harness.core.sampler import Sample, Sampler, SampleRequest, SamplingSpec, Seed
from harness.core.types import Example
from harness.data.chat.renderer import Renderer, get_completion_ending
from harness.data.completions.parser import CompletionParser
from harness.data.messages.values import to_text
from harness.data.rows import BadRowError, Row
from harness.data.schemas.columns import to_columns
from harness.data.schemas.records import Conversation
from harness.data.settings import SourceSettings
from harness.execution.executor import Executor
from harness.inference.prediction.rows import ConversationReader, JsonRow
from harness.models.embedding.policy import EmbeddingPolicy
from harness.stages.preference.reward_model import SCORES, to_scored_tokens


class PreparedRow(NamedTuple):
    """A row of the input, as a predictor has read it."""

    number: int
    columns: Mapping[str, object]
    length: int = 0
    """The most tokens that one of its sequences may have."""
    sequences: Sequence[np.ndarray] = ()
    record: Conversation | None = None
    text: str = ""


class Predictor(Protocol):
    """Reads rows without the model's weights, and then runs the model on them."""

    def prepare(self, number: int, row: Row) -> PreparedRow:
        """Raises `BadRowError` if the row lacks what the model needs."""

    def predict(self, rows: Sequence[PreparedRow], executor: Executor, sampler: Sampler) -> list[JsonRow]:
        """Returns the lines to write. Every rank calls it with the same rows, and gets the same."""


def _get_content(row: Row) -> Mapping[str, object]:
    if isinstance(row.content, BadRowError):
        raise row.content
    return row.content


@dataclass(frozen=True)
class CompletionPredictor:
    """Writes a line for each completion. A row's random numbers follow from the seed and its place in the file."""

    reader: ConversationReader
    renderer: Renderer
    spec: SamplingSpec
    seed: int

    def prepare(self, number: int, row: Row) -> PreparedRow:
        record = self.reader.read(row, RowView("prompts"))
        ids = self.renderer.prompt_ids(record)
        return PreparedRow(number, _get_content(row), len(ids) + self.spec.max_new_tokens, [ids], record)

    def predict(self, rows: Sequence[PreparedRow], executor: Executor, sampler: Sampler) -> list[JsonRow]:
        policy = executor.engine.policy
        spec = self.spec
        params = spec.to_params(
            get_completion_ending(policy.tokenizer, policy.lm.generation_config.eos_token_id).tokens
        )
        seeds = (Seed.reserve(np.random.default_rng([self.seed, row.number]), 0) for row in rows)
        requests = [
            SampleRequest(row.sequences[0], spec.max_new_tokens, params, seed, spec.completions_per_prompt)
            for row, seed in zip(rows, seeds, strict=True)
        ]
        groups = sampler.sample(requests)
        parser = CompletionParser(policy.tokenizer)
        return [self._to_line(row, sample, parser) for row, group in zip(rows, groups, strict=True) for sample in group]

    def _to_line(self, row: PreparedRow, sample: Sample, parser: CompletionParser) -> JsonRow:
        assert row.record
        ids = sample.ids[:-1] if sample.finish_reason == "stop" else sample.ids
        completion = parser.parse(row.sequences[0].tolist(), ids.tolist(), row.record.tools)
        line = self.reader.with_completion(row.columns, row.record, completion)
        # Training on a completion that is empty or cut off would teach the model to stop there, so `sft` must drop it.
        is_empty = not completion.content.strip() and not completion.tool_calls
        label = {"label": False} if sample.finish_reason == "length" or is_empty else {}
        return add_columns(line | {"finish_reason": sample.finish_reason}, {**label})


@dataclass(frozen=True)
class ScorePredictor:
    """Adds a reward model's `score`, or its `chosen_score` and `rejected_score` for a pair."""

    reader: ConversationReader
    renderer: Renderer

    def prepare(self, number: int, row: Row) -> PreparedRow:
        record = self.reader.read(row, RowView("demonstrations"))
        rendered = [self.renderer.conversation(record, each, "last_completion") for each in record.completions]
        if not all(rendered):
            raise BadRowError(None, "has no completion to score")
        sequences = [group[-1].ids for group in rendered]
        return PreparedRow(number, _get_content(row), max(map(len, sequences)), sequences)

    def predict(self, rows: Sequence[PreparedRow], executor: Executor, sampler: Sampler) -> list[JsonRow]:
        examples = [Example(tuple(map(to_scored_tokens, row.sequences))) for row in rows]
        scores = iter(executor.outputs(examples, SCORES)["values"].tolist())
        names = {1: ["score"], 2: ["chosen_score", "rejected_score"]}
        return [add_columns(row.columns, {name: next(scores) for name in names[len(row.sequences)]}) for row in rows]


@dataclass(frozen=True)
class EmbeddingPredictor:
    """Adds the `embedding` of each row's `text`."""

    settings: SourceSettings

    def prepare(self, number: int, row: Row) -> PreparedRow:
        columns = to_columns(row, self.settings)
        if not columns.first("text"):
            raise BadRowError(None, f"needs a text. Found {columns.found}. {columns.suggest_mapping('text')}")
        return PreparedRow(number, _get_content(row), text=to_text(columns["text"], columns.field("text")))

    def predict(self, rows: Sequence[PreparedRow], executor: Executor, sampler: Sampler) -> list[JsonRow]:
        policy = executor.engine.policy
        assert isinstance(policy, EmbeddingPolicy)
        ranks = executor.ranks
        texts = [row.text for row in rows[ranks.rank :: ranks.world_size]]
        own = policy.to_sentence_transformer().encode(texts, show_progress_bar=False).tolist() if texts else []
        by_rank = ranks.gather(own)
        vectors = (by_rank[index % ranks.world_size][index // ranks.world_size] for index in range(len(rows)))
        return [add_columns(row.columns, {"embedding": vector}) for row, vector in zip(rows, vectors, strict=True)]


def add_columns(row: Mapping[str, object], added: JsonRow) -> JsonRow:
    """A column of the row that has the name of a new one moves into `original`."""
    replaced = {name: row[name] for name in (*added, "original") if name in row}
    return {**row, **added} | ({"original": replaced} if replaced.keys() - {"original"} else {})
