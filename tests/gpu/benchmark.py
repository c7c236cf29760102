"""`scripts/benchmark_trl.py`, on a random model of Llama 3.2 1B's shape. Without TRL, we run alone."""

import functools
import random
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmark_trl import SAME_JOB, first_gap, race, share_of_matmul_rate, table_lines
from harness.engines.precision import has_fast_bf16
from race.course import Course
from race.running import OURS, TUNED
from tests.support.models import DECODER, save_model
from tests.support.rows import WORDS, assistant, user, write_jsonl

ONE_BILLION = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True,
}  # fmt: skip


def checks(device, small):
    for stage in ["sft"] if small else ["sft", "dpo"]:
        yield stage, functools.partial(_race, stage, device, small)


def course_of(stage, device, small):
    steps, words = (2, 10) if small else (20, 200)
    generator, model = random.Random(0), Path("racer").absolute()

    def text(share):
        return " ".join(generator.choices(WORDS, k=generator.randint(1, int(share * words))))

    rows = [
        {"prompt": [user(f"{n} {text(0.5)}")], "chosen": [assistant(text(1))], "rejected": [assistant(f"no {text(1)}")]}
        for n in range(8 * steps)
    ]
    if not model.exists():
        with torch.device(device):
            save_model(model, "llama", DECODER if small else ONE_BILLION, dtype=torch.bfloat16)
    precision = "bf16" if device == "cuda" and has_fast_bf16(torch.device(device)) else "fp32"
    return Course(str(model), str(write_jsonl("race.jsonl", rows)), stage, precision, device, steps)


def _race(stage, device, small):
    course = course_of(stage, device, small)
    torch.cuda.empty_cache()
    turns = race(course, {OURS: 1, TUNED: int(bool(find_spec("trl")))}, {})
    gaps = [first_gap(turns, name) for name in turns]
    assert max(gaps) <= SAME_JOB[course.precision], f"the first losses differ by {max(gaps):.2g}"
    table = list(table_lines(stage, turns)) or "skipped: needs trl"
    return {"against TRL": table, "share of the matmul rate": share_of_matmul_rate(turns), "turns": turns}
