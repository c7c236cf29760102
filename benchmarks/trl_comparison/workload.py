"""The training job that the harness and the other trainers all run, and what each reports about it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.measuring import read_jsonl

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BATCH_SIZE = 8
LORA_RANK = 8
LORA_ALPHA = 16
LEARNING_RATE = 1e-4
COMPLETION_TOKENS = 32  # under grpo, where a step is one prompt's completions
COLUMNS = {
    "sft": {"prompt": "prompt", "completion": "chosen"},
    "dpo": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"},
    "grpo": {"prompt": "prompt"},
    "distill": {"prompt": "prompt", "completion": "chosen"},
}
# The first DPO loss is always ln 2, and sampled completions differ between the trainers.
COMPARED_METRICS = {"sft": ["loss"], "dpo": ["logps/chosen", "logps/rejected"], "grpo": [], "distill": ["loss"]}


@dataclass(frozen=True)
class Workload:
    """One training job."""

    model: str
    rows: str
    """A JSON Lines file with `prompt`, `chosen` and `rejected`, each a list of messages."""
    stage: str
    precision: str
    device: str
    steps: int
    teacher: str | None = None

    @property
    def rows_per_step(self) -> int:
        return 1 if self.stage == "grpo" else BATCH_SIZE

    def read_examples(self) -> list[dict]:
        """Returns only as many examples as the steps need, so that neither trainer prepares more."""
        count = self.steps * self.rows_per_step
        rows = read_jsonl(Path(self.rows))
        if len(rows) < count:
            raise SystemExit(f"{self.steps} steps need {count} rows, and {len(rows)} are left. Lower --steps.")
        return [{name: row[source] for name, source in COLUMNS[self.stage].items()} for row in rows[:count]]

    def render_examples(self, tokenizer: "PreTrainedTokenizerBase") -> list[dict[str, str]]:
        """Turns the messages into text. Given messages, other trainers would also train on what follows the EOS."""
        return [
            {"prompt": tokenizer.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True)}
            | {name: row[name][0]["content"] for name in row.keys() - {"prompt"}}
            for row in self.read_examples()
        ]

    def sum_compared_metrics(self, metrics: Mapping[str, float], prefix: str = "") -> float | None:
        names = COMPARED_METRICS[self.stage]
        return sum(metrics[prefix + name] for name in names) if names else None


@dataclass(frozen=True)
class TrainingResult:
    """What a trainer reports about one run of the workload."""

    step_seconds: list[float]
    epochs: float
    """This is 1 if the steps took each example once."""
    first_loss: float | None
    """The first step's loss or, under dpo, its mean log-probability of a pair. It is None under grpo."""
    flops: float | None = None
    """The FLOPs that the steps needed. Only the harness counts them."""


def select_rows(pairs: Path, tokenizer: "PreTrainedTokenizerBase", max_tokens: int) -> Iterator[dict]:
    """Yields, for each prompt, the first pair that is short enough."""
    seen = set()
    for row in read_jsonl(pairs):
        conversations = [row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]]
        texts = tokenizer.apply_chat_template(conversations, tokenize=False)
        longest = max(len(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
        prompt = json.dumps(row["prompt"])
        if longest <= max_tokens and prompt not in seen:
            seen.add(prompt)
            yield row
