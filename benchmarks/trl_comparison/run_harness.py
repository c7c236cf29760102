"""Runs the workload with the harness's default settings and empty caches."""

from pathlib import Path

import harness.training.memory.fit  # noqa: F401 (imports are not timed)
from benchmarks.measuring import compose_settings, write_jsonl
from benchmarks.trl_comparison.workload import (
    BATCH_SIZE,
    COMPLETION_TOKENS,
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    TrainingResult,
    Workload,
)
from harness.storage.run_folder import RunFolder
from harness.sweeps.launchers.worker import train

STAGE_OVERRIDES = {
    "sft": ["stage.last_reply_only=true"],
    "dpo": [],
    "distill": [],
    "grpo": [f"stage.group_size={BATCH_SIZE}", f"stage.max_new_tokens={COMPLETION_TOKENS}", "stage.rewards=[length]"],
}


def run(workload: Workload, folder: Path, changes: list[str]) -> TrainingResult:
    rows = write_jsonl(
        folder / "rows.jsonl", _flag_earlier_turns(workload) if workload.teacher else workload.read_examples()
    )
    overrides = [
        f"model.name='{workload.model}'", f"stage={workload.stage}", f"engine.device={workload.device}", "logger=none",
        f"method.rank={LORA_RANK}", f"method.alpha={LORA_ALPHA}", f"optimizer.lr={LEARNING_RATE}",
        f"data.path='{rows}'", f"data.cache_dir='{folder / 'cache'}'", "data.shuffle=false", "data.max_length=8192",
        f"train.batch_size={workload.rows_per_step}", f"train.max_steps={workload.steps}",
        f"train.precision={workload.precision}", f"run.dir='{folder / 'run'}'",
    ]  # fmt: skip
    overrides += [f"stage.teacher='{workload.teacher}'"] if workload.teacher else []
    train(compose_settings(*overrides, *STAGE_OVERRIDES[workload.stage], *changes))
    lines = RunFolder(folder / "run").read_metrics()
    return TrainingResult(
        step_seconds=[line["perf/step_seconds"] for line in lines],
        epochs=lines[-1]["train/epoch"],
        first_loss=workload.sum_compared_metrics(lines[0], prefix="train/"),
        flops=sum(line["perf/tflops_per_device"] * line["perf/step_seconds"] for line in lines) * 1e12,
    )


def _flag_earlier_turns(workload: Workload) -> list[dict]:
    """Leaves only the last assistant turn in the loss, as the other trainers do."""
    rows = workload.read_examples()
    return [row | {"prompt": [turn | {"train": False} for turn in row["prompt"]]} for row in rows]
