"""Runs the workload with Unsloth, which needs a GPU. It patches TRL, and so must be imported first."""

from pathlib import Path

from unsloth import FastLanguageModel

from benchmarks.trl_comparison import run_trl
from benchmarks.trl_comparison.workload import LORA_ALPHA, LORA_RANK, TrainingResult, Workload

LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def run(workload: Workload, folder: Path, changes: list[str]) -> TrainingResult:
    model, _ = FastLanguageModel.from_pretrained(
        workload.model, max_seq_length=8192, load_in_4bit=False, use_gradient_checkpointing=False
    )
    adapted = FastLanguageModel.get_peft_model(
        model, r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=LINEAR_LAYERS, use_gradient_checkpointing=False
    )
    return run_trl.run(workload, folder, changes, tuned=True, adapted=adapted)
