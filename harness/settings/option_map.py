"""The keys that correspond to other trainers' options. Error messages and `harness import` both read this."""

import re

# LLaMA-Factory's options that differ from a key only in name, by the method or the stage to which they apply.
LLAMA_FACTORY = {
    "any": {
        "model_revision": "model.revision",
        "trust_remote_code": "model.trust_remote_code",
        "quantization_bit": "model.quantization.bits",
        "quantization_type": "model.quantization.type",
        "double_quantization": "model.quantization.double",
        "moe_aux_loss_coef": "model.router_loss",
        "cutoff_len": "data.max_length",
        "max_samples": "data.max_examples",
        "learning_rate": "optimizer.lr",
        "weight_decay": "optimizer.weight_decay",
        "adam_epsilon": "optimizer.eps",
        "num_train_epochs": "train.epochs",
        "tf32": "train.tf32",
        "torch_compile": "train.compile",
        "early_stopping_steps": "eval.patience",
        "output_dir": "run.dir",
        "seed": "seed",
    },
    "lora": {
        "lora_rank": "method.rank",
        "lora_alpha": "method.alpha",
        "lora_dropout": "method.dropout",
        "lora_target": "method.target",
        "additional_target": "method.extra_modules",
        "use_rslora": "method.rslora",
        "use_dora": "method.dora",
        "loraplus_lr_ratio": "method.lr_ratio",
        "loraplus_lr_embedding": "method.embedding_lr",
        "pissa_init": "method.pissa",
        "create_new_adapter": "method.new_adapter",
    },
    "pissa": {"pissa_iter": "method.pissa_iterations"},
    "llama_pro": {"use_llama_pro": "method.llama_pro", "freeze_trainable_layers": "method.layers"},
    "freeze": {
        "freeze_trainable_layers": "method.layers",
        "freeze_trainable_modules": "method.modules",
        "freeze_extra_modules": "method.extra_modules",
    },
    "galore": {
        "galore_target": "method.target",
        "galore_rank": "method.rank",
        "galore_update_interval": "method.update_interval",
        "galore_scale": "method.scale",
        "galore_proj_type": "method.projection",
        "galore_layerwise": "method.layerwise",
    },
    "badam": {
        "badam_mode": "method.mode",
        "badam_start_block": "method.start_block",
        "badam_switch_mode": "method.order",
        "badam_switch_interval": "method.switch_interval",
        "badam_update_ratio": "method.ratio",
        "badam_mask_mode": "method.mask",
        "badam_verbose": "method.verbose",
    },
    "pt": {"packing": "stage.packing"},
    "sft": {"train_on_prompt": "stage.train_on_prompt", "mask_history": "stage.last_reply_only"},
    "dpo": {
        "pref_loss": "stage.loss",
        "pref_beta": "stage.beta",
        "pref_ftx": "stage.sft_weight",
        "dpo_label_smoothing": "stage.label_smoothing",
        "simpo_gamma": "stage.gamma",
        "ref_model_quantization_bit": "stage.ref_bits",
    },
    "kto": {
        "pref_beta": "stage.beta",
        "pref_ftx": "stage.sft_weight",
        "kto_chosen_weight": "stage.desirable_weight",
        "kto_rejected_weight": "stage.undesirable_weight",
        "ref_model_quantization_bit": "stage.ref_bits",
    },
    "ppo": {
        "ppo_buffer_size": "stage.buffer_size",
        "ppo_epochs": "stage.epochs",
        "ppo_score_norm": "stage.score_norm",
        "ppo_whiten_rewards": "stage.whiten_rewards",
        "ppo_target": "stage.kl_target",
        "ref_model_quantization_bit": "stage.ref_bits",
        "reward_model_quantization_bit": "stage.reward_bits",
        "max_new_tokens": "stage.max_new_tokens",
        "temperature": "stage.temperature",
        "top_p": "stage.top_p",
        "top_k": "stage.top_k",
    },
}

# The options that TRL and Axolotl both have, and that differ from a key only in name.
_SHARED = {
    "trust_remote_code": "model.trust_remote_code",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "adam_epsilon": "optimizer.eps",
    "tf32": "train.tf32",
    "torch_compile": "train.compile",
    "chat_template_kwargs": "model.chat_template_kwargs",
    "output_dir": "run.dir",
    "seed": "seed",
}
_SHARED_LORA = {
    "lora_r": "method.rank",
    "lora_alpha": "method.alpha",
    "lora_dropout": "method.dropout",
    "lora_modules_to_save": "method.extra_modules",
    "lora_target_parameters": "method.peft.target_parameters",
}
TRL = {
    "any": _SHARED
    | {
        "model_revision": "model.revision",
        "chat_template_path": "model.chat_template",
        "router_aux_loss_coef": "model.router_loss",
        "num_train_epochs": "train.epochs",
        "full_determinism": "train.deterministic",
    },
    "fixed_completions": {"max_length": "data.max_length"},
    "lora": _SHARED_LORA | {"use_rslora": "method.rslora", "use_dora": "method.dora"},
    "quantized": {
        "bnb_4bit_quant_type": "model.quantization.type",
        "use_bnb_nested_quant": "model.quantization.double",
    },
    "dpo": {"beta": "stage.beta"},
    "kto": {
        "beta": "stage.beta",
        "desirable_weight": "stage.desirable_weight",
        "undesirable_weight": "stage.undesirable_weight",
    },
    "grpo": {
        "beta": "stage.beta",
        "num_generations": "stage.group_size",
        "max_completion_length": "stage.max_new_tokens",
        "temperature": "stage.temperature",
        "top_p": "stage.top_p",
        "top_k": "stage.top_k",
        "num_iterations": "stage.epochs",
        "mask_truncated_completions": "stage.mask_truncated",
    },
    "ppo_surrogate": {"epsilon": "stage.clip", "epsilon_high": "stage.clip_high"},
    "cispo": {"epsilon_high": "stage.ratio_cap"},
    "sapo": {
        "sapo_temperature_pos": "stage.sapo_temperature",
        "sapo_temperature_neg": "stage.sapo_negative_temperature",
    },
}
AXOLOTL = {
    "any": _SHARED
    | {
        "revision_of_model": "model.revision",
        "tokenizer_config": "model.tokenizer",
        "tokens": "model.new_tokens",
        "sequence_len": "data.max_length",
        "default_system_message": "data.system_prompt",
        "num_epochs": "train.epochs",
        "early_stopping_patience": "eval.patience",
    },
    "wandb": {"wandb_project": "logger.project", "wandb_entity": "logger.entity"},
    "mlflow": {"mlflow_tracking_uri": "logger.tracking_uri", "mlflow_experiment_name": "logger.experiment"},
    "lora": _SHARED_LORA
    | {
        "peft_use_rslora": "method.rslora",
        "peft_use_dora": "method.dora",
        "lora_rank_pattern": "method.peft.rank_pattern",
        "lora_alpha_pattern": "method.peft.alpha_pattern",
        "loraplus_lr_ratio": "method.lr_ratio",
        "loraplus_lr_embedding": "method.embedding_lr",
    },
    "sft": {"train_on_inputs": "stage.train_on_prompt"},
    "dpo": {"rl_beta": "stage.beta", "dpo_beta": "stage.beta", "dpo_label_smoothing": "stage.label_smoothing"},
    "orpo": {"orpo_alpha": "stage.beta"},
    "simpo": {"simpo_gamma": "stage.gamma"},
    "kto": {
        "rl_beta": "stage.beta",
        "kto_desirable_weight": "stage.desirable_weight",
        "kto_undesirable_weight": "stage.undesirable_weight",
    },
}

_BATCH_SIZE = (
    "train.batch_size, which counts the examples of a step over all devices. Gradient accumulation follows from it"
)
# What takes the place of each option that needs more than a new name.
REPLACED = {
    "model_name_or_path base_model": "model.name",
    "adapter_name_or_path lora_model_dir": "model.adapters",
    "dataset dataset_name datasets train_file": "data.path",
    "eval_dataset test_datasets validation_file": "data.eval_path",
    "val_size val_set_size": "data.eval_fraction",
    "max_seq_length max_seq_len": "data.max_length",
    "template": "model.chat_template",
    "finetuning_type adapter use_peft use_lora": "method=lora, method=full or another method",
    "load_in_4bit load_in_8bit": "model.quantization.bits",
    "target_modules lora_target_modules lora_target_linear": "method.target",
    "r": "method.rank",
    "modules_to_save": "method.extra_modules",
    "gradient_accumulation_steps per_device_train_batch_size micro_batch_size": _BATCH_SIZE,
    "optim": "optimizer=adamw or another optimizer",
    "adam_beta1 adam_beta2": "optimizer.betas",
    "lr_scheduler lr_scheduler_type": "schedule=cosine or another schedule",
    "warmup_ratio warmup_steps": "schedule.warmup",
    "bf16 fp16 pure_bf16 dtype torch_dtype": "train.precision",
    "logging_steps": "train.log_every",
    "eval_steps": "train.eval_every",
    "save_steps": "train.save_every",
    "save_total_limit": "train.keep_checkpoints",
    "load_best_model_at_end": "eval.keep=best",
    "metric_for_best_model": "eval.monitor",
    "report_to": "logger=wandb, logger=tensorboard or logger=mlflow",
    "deepspeed": "engine=zero1, engine=zero2 or engine=zero3",
    "fsdp": "engine=fsdp",
    "context_parallel_size sequence_parallel_degree": "engine.context_parallel",
    "activation_offloading": "train.offload_activations",
    "use_vllm": "sampler=vllm",
    "reward_funcs": "stage.rewards",
    "environment_factory": "stage.environment",
    "resume_from_checkpoint": "`harness resume RUN`",
    "push_to_hub hub_model_id": "`harness export RUN --push REPO`",
}


def find_our_spelling(option: str) -> str | None:
    """Returns what takes the place of another trainer's option or flag, in any letter case."""
    name = re.sub(r"^-+|=.*", "", option).replace("-", "_").lower()
    replaced = {each: ours for names, ours in REPLACED.items() for each in names.split()}
    tables = [replaced, *TRL.values(), *LLAMA_FACTORY.values(), *AXOLOTL.values()]
    return next((table[name] for table in tables if name in table), None)
