"""Runs the workload with TRL, either with its defaults or tuned for speed."""

from functools import partial
from pathlib import Path

import torch
import yaml
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer

from benchmarks.trl_comparison.step_timer import StepTimer
from benchmarks.trl_comparison.workload import (
    BATCH_SIZE,
    COMPLETION_TOKENS,
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    TrainingResult,
    Workload,
)

TRAINERS = {
    "sft": (SFTConfig, SFTTrainer),
    "dpo": (DPOConfig, DPOTrainer),
    "grpo": (GRPOConfig, GRPOTrainer),
    "distill": (GKDConfig, GKDTrainer),
}


def run(
    workload: Workload, folder: Path, changes: list[str], *, tuned: bool, adapted: torch.nn.Module | None = None
) -> TrainingResult:
    """`adapted` is a model that another library has already loaded and given its adapter."""
    options = _build_required_options(workload)
    if tuned:
        options |= _build_tuned_options(workload)
    if adapted:
        del options["model_init_kwargs"]
    for change in changes:
        key, _, value = change.partition("=")
        options[key] = yaml.safe_load(value)

    config_class, trainer_class = TRAINERS[workload.stage]
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    timer = StepTimer()
    lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trainer_class(
        adapted or workload.model,
        args=config_class(output_dir=str(folder), **options),
        train_dataset=Dataset.from_list(workload.render_examples(tokenizer)),
        processing_class=tokenizer,
        peft_config=None if adapted else lora,
        callbacks=[timer],
        **_build_stage_arguments(workload, tokenizer),
    )
    trainer.train()
    first_loss = workload.sum_compared_metrics(trainer.state.log_history[0])
    return TrainingResult(timer.seconds, trainer.state.epoch, first_loss)


def _build_stage_arguments(workload: Workload, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    if workload.stage == "distill":
        return {"teacher_model": workload.teacher, "data_collator": partial(_collate_texts, tokenizer)}
    return {"reward_funcs": reward_brevity} if workload.stage == "grpo" else {}


def _collate_texts(tokenizer: PreTrainedTokenizerBase, rows: list[dict[str, str]]) -> dict[str, torch.Tensor]:
    """The collator of `GKDTrainer` would also train on what follows the EOS token."""
    texts = [row["prompt"] + row["completion"] + tokenizer.eos_token for row in rows]
    batch = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for own, row in zip(labels, rows, strict=True):
        own[: len(tokenizer.encode(row["prompt"], add_special_tokens=False))] = -100
    return {**batch, "labels": labels}


def reward_brevity(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-float(len(ids)) for ids in completion_ids]


def _build_required_options(workload: Workload) -> dict[str, object]:
    """Returns the options that make TRL do the same job as the harness."""
    common = {
        "max_steps": workload.steps,
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": BATCH_SIZE,
        "bf16": workload.precision == "bf16",
        "use_cpu": workload.device == "cpu",
        "logging_first_step": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    if workload.stage == "grpo":
        sampling = {"num_generations": BATCH_SIZE, "max_completion_length": COMPLETION_TOKENS}
        return common | sampling | {"shuffle_dataset": False}
    if workload.stage == "distill":  # forward KL on the data's completions
        dtype = "bfloat16" if workload.precision == "bf16" else "float32"
        common |= {"lmbda": 0.0, "beta": 0.0, "teacher_model_init_kwargs": {"dtype": dtype}}
    return common | {"max_length": None, "train_sampling_strategy": "sequential"}


def _build_tuned_options(workload: Workload) -> dict[str, object]:
    dtype = "bfloat16" if workload.precision == "bf16" else "float32"
    options: dict[str, object] = {"gradient_checkpointing": False, "model_init_kwargs": {"dtype": dtype}}
    # On a CPU, one example at a time is fastest, since nothing is padded. Sampled completions are equally long anyway.
    if workload.device == "cpu" and workload.stage != "grpo":
        options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH_SIZE}
    return options
