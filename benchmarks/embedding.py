"""Compares `stage=embed` with `SentenceTransformerTrainer` on GSM8K, and measures what it learns."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sized
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measuring import (
    MIB,
    compose_settings,
    format_median,
    read_jsonl,
    run_alternating,
    run_in_new_process,
    write_jsonl,
)
from harness import api
from harness.data.sampling.batching import batch_without_duplicates

BATCH_SIZE = 64
STEPS = 6
ROUNDS = 3
LEARNING_RATE = 2e-5
VALIDATION_ROWS = 500
SHORT_TEXT_TOKENS = 32


def train_with_harness(
    model: str, rows: Path, precision: str, batch_size: int, steps: int, *more_overrides: str
) -> dict[str, float]:
    from harness.tracking.console import setup_logging

    setup_logging(muted=True)
    import matplotlib.figure  # noqa: F401 (imports are not timed)

    import harness.models.embedding.st_io
    import harness.training.memory.fit  # noqa: F401
    from harness.sweeps.launchers.worker import train

    with tempfile.TemporaryDirectory() as folder:
        overrides = [
            "stage=embed", "method=full", f"model.name='{model}'", f"data.path='{rows}'", "data.shuffle=false",
            f"train.precision={precision}", f"train.batch_size={batch_size}", f"train.max_steps={steps}", "logger=none",
            f"optimizer.lr={LEARNING_RATE}", f"data.cache_dir='{folder}/cache'", f"run.dir='{folder}/run'",
        ]  # fmt: skip
        started = time.perf_counter()
        train(compose_settings(*overrides, *more_overrides))
        return _read_time_and_memory(started)


def train_with_sentence_transformers(
    model: str, rows: Path, precision: str, batch_size: int, steps: int
) -> dict[str, float]:
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from torch import cuda
    from transformers import PrinterCallback

    def batch_in_order(dataset: Sized, batch_size: int, **_: object) -> list[list[int]]:
        return np.arange(len(dataset)).reshape(-1, batch_size).tolist()

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        encoder = SentenceTransformer(model)
        arguments = SentenceTransformerTrainingArguments(
            folder, per_device_train_batch_size=batch_size, max_steps=steps, learning_rate=LEARNING_RATE,
            batch_sampler=batch_in_order, bf16=precision == "bf16", use_cpu=not cuda.is_available(), save_strategy="no",
            report_to="none", disable_tqdm=True,
        )  # fmt: skip
        dataset = Dataset.from_list(read_jsonl(rows))
        trainer = SentenceTransformerTrainer(encoder, arguments, dataset, loss=MultipleNegativesRankingLoss(encoder))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        encoder.save(folder, create_model_card=False)
        return _read_time_and_memory(started)


def _read_time_and_memory(started: float) -> dict[str, float]:
    import torch

    from harness.training.callbacks.throughput import measure_peak_memory

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return {"seconds": time.perf_counter() - started, "MiB": measure_peak_memory(device) / MIB}


def compare_speed(options: argparse.Namespace, folder: Path) -> None:
    rows = write_jsonl(folder / "rows.jsonl", read_jsonl(options.gsm8k / "train.jsonl")[: BATCH_SIZE * STEPS])
    job = (options.model, rows, options.precision, BATCH_SIZE, STEPS)
    measurements = {
        "harness": lambda: run_in_new_process(train_with_harness, *job),
        "baseline": lambda: run_in_new_process(train_with_sentence_transformers, *job),
    }
    results = run_alternating(measurements, ROUNDS)
    for unit in ("seconds", "MiB"):
        own = [result[unit] for result in results["harness"]]
        ratios = [baseline[unit] / value for baseline, value in zip(results["baseline"], own, strict=True)]
        print(f"{unit}: {statistics.median(own):,.0f}; sentence-transformers takes {format_median(ratios)} times that.")


def measure_memory(options: argparse.Namespace, folder: Path) -> None:
    rows = write_jsonl(folder / "rows.jsonl", read_jsonl(options.gsm8k / "train.jsonl")[:2048])
    train = partial(run_in_new_process, train_with_harness, options.model, rows, options.precision)
    truncation = f"data.max_length={SHORT_TEXT_TOKENS}"  # this saves time; a micro-batch holds as many tokens anyway
    small = train(64, 2, truncation)["MiB"]
    large = train(1024, 2, truncation)["MiB"]
    print(f"Peak: {small:,.0f} MiB at a batch of 64, and {large:,.0f} at 1,024 ({large / small:.2f} times).")


def measure_learning(options: argparse.Namespace, folder: Path) -> None:
    def write_pairs(name: str, count: int) -> Path:
        rows = read_jsonl(options.gsm8k / name)[:count]
        # A whole answer repeats most of its question, and leaves nothing to learn. Its last step does not.
        rows = [row | {"answer": row["answer"].splitlines()[-2]} for row in rows]
        return write_jsonl(folder / name, rows)

    shared = {
        "data.path": str(write_pairs("train.jsonl", options.rows)),
        "data.eval_path": str(write_pairs("test.jsonl", VALIDATION_ROWS)),
        "model.name": options.model,
        "train.precision": options.precision,
    }
    for method in ("lora", "full"):
        job = ["stage=embed", f"method={method}", "train.epochs=1", f"train.batch_size={BATCH_SIZE}", "logger=none"]
        history = api.train(job, shared, {"run.dir": str(folder / method)}).history()
        metrics = history[["eval/loss", "eval/ndcg@10", "eval/recall@1", "eval/recall@10"]].dropna()
        print(f"{method}, before and after:\n{metrics.to_string()}")


def time_batch_sampler(options: argparse.Namespace, folder: Path) -> None:
    random = np.random.default_rng(0)
    for rows in (10_000, 100_000, 1_000_000):
        # Most anchors occur a few times, and a tenth of the rows share one positive.
        positives = np.where(random.random(rows) < 0.1, 0, np.arange(rows)) + rows
        keys = np.stack([random.integers(rows // 3, size=rows), positives], axis=1)
        started = time.perf_counter()
        batch_without_duplicates(random.permutation(rows), keys, BATCH_SIZE)
        print(f"no_duplicates on {rows:,} rows: {time.perf_counter() - started:.2f} s")


PARTS = {"speed": compare_speed, "memory": measure_memory, "learning": measure_learning, "sampler": time_batch_sampler}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rows", type=int, default=1920, help="the number of training examples")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            PARTS[name](options, Path(folder))
