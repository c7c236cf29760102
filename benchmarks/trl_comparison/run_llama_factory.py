"""Runs the workload with LLaMA-Factory, tuned as TRL is. It runs in an environment of its own, without the harness."""

import json
from pathlib import Path

import yaml
from llamafactory.train.tuner import run_exp
from transformers import AutoTokenizer

from benchmarks.measuring import write_jsonl
from benchmarks.trl_comparison.step_timer import StepTimer
from benchmarks.trl_comparison.workload import (
    BATCH_SIZE,
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    TrainingResult,
    Workload,
)

COLUMNS = {"sft": {"response": "completion"}, "dpo": {"chosen": "chosen", "rejected": "rejected"}}


def run(workload: Workload, folder: Path, changes: list[str]) -> TrainingResult:
    _write_dataset(workload, folder)
    micro_batch = 1 if workload.device == "cpu" else BATCH_SIZE
    options = {
        "model_name_or_path": workload.model, "stage": workload.stage, "do_train": True, "finetuning_type": "lora",
        "lora_rank": LORA_RANK, "lora_alpha": LORA_ALPHA, "lora_target": "all", "learning_rate": LEARNING_RATE,
        "dataset_dir": str(folder), "dataset": "rows", "template": "empty", "cutoff_len": 8192,
        "disable_shuffling": True, "max_steps": workload.steps, "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": BATCH_SIZE // micro_batch, "disable_gradient_checkpointing": True,
        "bf16": workload.precision == "bf16", "use_cpu": workload.device == "cpu", "output_dir": str(folder / "run"),
        "logging_first_step": True, "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    for change in changes:
        key, _, value = change.partition("=")
        options[key] = yaml.safe_load(value)
    timer = StepTimer()
    run_exp(options, callbacks=[timer])
    return TrainingResult(timer.seconds, timer.state.epoch, workload.sum_compared_metrics(timer.state.log_history[0]))


def _write_dataset(workload: Workload, folder: Path) -> None:
    """The template `empty` adds nothing to the texts, and so no EOS token."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    rows = [
        {name: text if name == "prompt" else text + tokenizer.eos_token for name, text in row.items()}
        for row in workload.render_examples(tokenizer)
    ]
    columns = {"prompt": "prompt", "query": None, **COLUMNS[workload.stage]}
    file = write_jsonl(folder / "rows.jsonl", rows)
    description = {"file_name": file.name, "ranking": workload.stage == "dpo", "columns": columns}
    (folder / "dataset_info.json").write_text(json.dumps({"rows": description}), "utf-8")
