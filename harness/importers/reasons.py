"""The reasons why options of TRL and Axolotl have no key."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from harness.core.errors import did_you_mean

# Each reason has the glob patterns of its options.
UNMAPPED = {
    "It is always done where it applies": (
        "do_train do_eval precompute_ref_* disable_dropout lora_task_type remove_unused_columns save_safetensors "
        "strict model_type tokenizer_type is_*_derived_model resize_token_embeddings* tokenizer_use_fast "
        "processor_type skip_prepare_dataset lora_fan_in_fan_out low_cpu_mem_usage"
    ),
    "Examples are never padded, and never attend to each other. train.batch_size counts examples, not packs": (
        "*packing* padding_free pad_to_* group_by_length pad_token"
    ),
    "The padding-free path chooses its own kernels": (
        "attn_implementation *_attention flash_attn_* *liger* *_kernel use_*kernels cut_cross_entropy use_*moe "
        "gradient_checkpointing_kwargs bnb_4bit_quant_storage experts_implementation flex_attn_*"
    ),
    "Axolotl's plug-ins do not run here. Those for kernels are not needed": "plugins",
    "What trains is chosen by method=freeze, and in a VLM by method.parts": "unfrozen_parameters freeze_mm_modules",
    "engine.shard_size is the number of ranks over which one copy of the model is sharded": "dp_*_size",
    "Files are streamed into a cache, which follows their content": (
        "dataset_prepared_path dataset_num_proc dataset_processes *streaming dataloader_*"
    ),
    "train.micro_batch_tokens bounds memory, in evaluation too": "*eval_batch_size eval_accumulation_steps",
    "train.precision decides every dtype": "dtype torch_dtype fp8* *float16",
    "A run is never overwritten. `harness resume` continues it, from the harness's own checkpoint": (
        "overwrite_output_dir *resume_from_checkpoint* save_only_model"
    ),
    "`harness export RUN --push REPO` uploads the result. No secret is stored": "push_to_hub hub_* *_token",
    "The harness's intervals are in steps. `harness plan` shows how many an epoch has": "*s_per_epoch",
    "A run is logged under its folder's name, with samples": (
        "run_name wandb_* mlflow_* logging_* log_* num_completions_to_print save_first_step"
    ),
    "The engine and cluster settings control that": "ddp_* fsdp_* local_rank accelerator_config",
    "The sampler group has the keys for vLLM": "vllm*",
    "Export those variables in the shell, or in cluster.setup": "env",
    "The tokenizer's own special tokens are used. model.new_tokens adds others": "special_tokens eot_tokens",
}


def find_reason(name: str, reasons: Mapping[str, str]) -> str | None:
    matches = (reason for reason, patterns in reasons.items() for each in patterns.split() if fnmatchcase(name, each))
    return next(matches, None)


def explain_unread(name: str, renamed: Mapping[str, Mapping[str, str]]) -> str:
    """Returns the reason why no converter has read an option. `renamed` is its trainer's part of the option map."""
    known = [option for names in renamed.values() for option in names]
    if name in known or name in ("eval_steps", "save_steps") or name.startswith("lora_target"):
        return "The file's other options leave it without effect"
    hint = did_you_mean(name, known, min_similarity=0.9)  # far more often, it is a real option that we lack
    return find_reason(name, UNMAPPED) or f"The harness has no such setting.{hint}".removesuffix(".")
