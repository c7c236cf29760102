"""Converts a training config of Axolotl."""

from collections.abc import Iterator

from pydantic import NonNegativeFloat, PositiveInt

from harness.core.errors import UserError
from harness.importers import common_options, reasons, training_args, trl_grpo
from harness.importers.dataset_entries import convert_entry, to_data_keys
from harness.importers.options import PLACEHOLDER, ConfigChange, SourceOptions
from harness.settings.option_map import AXOLOTL, TRL

ALIASES = {"per_device_train_batch_size": "micro_batch_size", "optim": "optimizer", "lr_scheduler_type": "lr_scheduler"}
"""Axolotl's names for options of transformers."""
DEFAULTS = {"num_epochs": 1, "sequence_len": 512, "seed": 42}
PREFERENCE_LOSSES = {"dpo": "sigmoid", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
RL_KINDS = (*PREFERENCE_LOSSES, "kto", "grpo", "gdpo")
OTHER_OBJECTIVES = {
    "process_reward_model": "The harness does not train process reward models",
    "diffusion": "The harness does not train diffusion models",
    "kd_trainer": "The harness distils from a model, and not from stored logits. See stage=distill",
}
"""Without one of these options, the file would describe another job, so it is not converted."""
Entries = list[dict[str, object]]


def convert(options: SourceOptions, devices: int) -> Iterator[ConfigChange]:
    options.alias(ALIASES)
    options.unnest("trl")
    kind = options.take("rl", str, "sft")
    _check_objective(options, kind)
    yield from _convert_stage(options, kind)
    yield from _convert_model(options)
    yield from _convert_method(options)
    yield from _convert_data(options)
    yield from training_args.convert_optimizer(options)
    yield from _convert_batch_size(options, devices, kind)
    yield from options.take_renamed(AXOLOTL["any"], DEFAULTS)
    learning_rate = options.take("learning_rate", float, 0.0)
    yield from training_args.convert_schedule(options, learning_rate, default="cosine")
    if "warmup_steps" not in options and "warmup_ratio" not in options:
        options.note("warmup_ratio", "Not set, so it is 0.03, which Axolotl limits to 100 steps")
        yield ConfigChange("warmup_ratio", {"schedule.warmup": 0.03})
    if ratio := options.take("cosine_min_lr_ratio", float):
        yield ConfigChange("cosine_min_lr_ratio", {"schedule.min_lr": ratio * learning_rate})
    yield from _convert_execution(options)
    yield from training_args.convert_intervals(options, eval_default="steps" if "eval_steps" in options else "no")
    yield from _convert_loggers(options)


def explain_unread(name: str) -> str:
    return reasons.explain_unread(name, AXOLOTL | {"grpo": TRL["grpo"]})


def _check_objective(options: SourceOptions, kind: str) -> None:
    if kind not in ("sft", *RL_KINDS):
        raise UserError(f"rl: the harness does not have {kind}. It converts {', '.join(RL_KINDS)}.")
    for name, reason in OTHER_OBJECTIVES.items():
        if options.take(name, object):
            raise UserError(f"{name}: {reason}.")


def _convert_batch_size(options: SourceOptions, devices: int, kind: str) -> Iterator[ConfigChange]:
    """Devices that divide a sequence or a layer among them share one micro-batch."""
    name = "sequence_parallel_degree" if "sequence_parallel_degree" in options else "context_parallel_size"
    context_parallel = options.take(name, PositiveInt, 1)
    if context_parallel > 1:
        yield ConfigChange(name, {"engine.context_parallel": context_parallel})
    tensor_parallel = options.take("tensor_parallel_size", PositiveInt, 1)
    if tensor_parallel > 1:
        options.note("tensor_parallel_size", "The harness has no tensor parallelism. FSDP shards the model")
    accumulation = options.take("batch_size", PositiveInt, 1) // options.take("micro_batch_size", PositiveInt, 1)
    yield from training_args.convert_batch_size(
        options,
        max(1, devices // (context_parallel * tensor_parallel)),
        default=1,
        group_size=trl_grpo.get_group_size(options) if kind in ("grpo", "gdpo") else 1,
        default_accumulation=max(1, accumulation),
    )


def _convert_stage(options: SourceOptions, kind: str) -> Iterator[ConfigChange]:
    if kind in ("grpo", "gdpo"):
        yield from trl_grpo.convert_grpo(options)
        if kind == "gdpo":
            yield ConfigChange("rl", {"stage.advantage": "gdpo", "stage.gdpo.gate": "off"})
        return
    if kind in PREFERENCE_LOSSES:
        yield ConfigChange("rl", {"stage.name": "dpo", "stage.loss": PREFERENCE_LOSSES[kind]})
        yield from options.take_renamed(AXOLOTL["dpo"] | AXOLOTL.get(kind, {}), {})
        return
    if kind == "sft" and options.take("reward_model", bool):
        kind = "rm"
    elif kind == "sft" and _is_pretraining(options):
        kind = "pt"
    yield ConfigChange("rl", {"stage.name": kind})
    yield from options.take_renamed(AXOLOTL.get(kind, {}), {})


def _is_pretraining(options: SourceOptions) -> bool:
    is_plain_text = {entry.get("type") == "completion" for entry in options.take("datasets", Entries, [])}
    return "pretraining_dataset" in options or is_plain_text == {True}


def _convert_model(options: SourceOptions) -> Iterator[ConfigChange]:
    yield ConfigChange("base_model", {"model.name": options.take_model_name("base_model")})
    if "lora_model_dir" in options:
        yield ConfigChange("lora_model_dir", {"model.adapters": [options.take_model_name("lora_model_dir")]})
    template = options.take("chat_template", str, "tokenizer_default")
    if (jinja := options.take("chat_template_jinja", str)) and (file := options.find(jinja)):
        yield ConfigChange("chat_template_jinja", {"model.chat_template": str(file)})
    elif jinja:
        options.note("chat_template_jinja", "Save it as a file, and name that in model.chat_template")
    elif template != "tokenizer_default":
        options.note("chat_template", f"The tokenizer's own replaces {template}. `harness preview` shows it")


def _convert_method(options: SourceOptions) -> Iterator[ConfigChange]:
    adapter = options.take("adapter", str)
    if adapter not in (None, "lora", "qlora"):
        options.note("adapter", f"The harness does not have {adapter}, so LoRA is used instead")
    yield ConfigChange("adapter", {"method.name": "lora" if adapter else "full"})
    if adapter:
        yield from options.take_renamed(AXOLOTL["lora"], {})
        named = common_options.take_lora_targets(options)
        takes_all = options.take("lora_target_linear", bool) or not named
        yield ConfigChange("lora_target_modules", {"method.target": ["all"] if takes_all else named})
    for bits in (4, 8):
        if options.take(f"load_in_{bits}bit", bool) or (adapter, bits) == ("qlora", 4):
            yield ConfigChange(f"load_in_{bits}bit", {"model.quantization.bits": bits})


def _convert_data(options: SourceOptions) -> Iterator[ConfigChange]:
    option = "pretraining_dataset" if "pretraining_dataset" in options else "datasets"
    entries = options.take(option, Entries | str) or PLACEHOLDER
    if entries == PLACEHOLDER:
        options.note(option, "It is not set. Fill in data.path")
    entries = [{"path": entries}] if isinstance(entries, str) else entries
    yield ConfigChange(option, to_data_keys([convert_entry(entry, option, options) for entry in entries]))
    size = options.take("val_set_size", NonNegativeFloat, 0)
    if size >= 1:
        options.note("val_set_size", "It is a number of examples, and data.eval_fraction is a fraction. Set that")
    elif size:
        yield ConfigChange("val_set_size", {"data.eval_fraction": size})
    if held_out := options.take("test_datasets", Entries):
        if len(held_out) > 1:
            options.note("test_datasets", "Only the first is used. Give the others as eval_path under data.sources")
        source = convert_entry(held_out[0], "test_datasets", options)
        if count := source.pop("max_examples", None):
            options.note("test_datasets", f"All its examples are used, not {count}. Set data.eval_source.fraction")
        yield ConfigChange("test_datasets", {"data.eval_source": source})
    if options.take("excess_length_strategy", str, "drop") == "drop" and not _is_pretraining(options):
        yield ConfigChange("excess_length_strategy", {"data.overlong": "drop"})


def _convert_execution(options: SourceOptions) -> Iterator[ConfigChange]:
    bf16 = options.take("bf16", bool | str, "auto")
    fp16 = options.take("fp16", bool)
    if bf16 != "auto":
        yield ConfigChange("bf16", {"train.precision": "bf16" if bf16 else "fp16" if fp16 else "fp32"})
    if checkpointing := options.take("gradient_checkpointing", bool | str):
        yield ConfigChange("gradient_checkpointing", {"train.gradient_checkpointing": True})
    if checkpointing in ("offload", "offload_disk"):
        yield ConfigChange("gradient_checkpointing", {"train.offload_activations": True})
    yield from common_options.convert_activation_offloading(options)
    if "fsdp" not in options and (config := options.take("fsdp_config", dict[str, object])):
        offloads = any(config.get(name) for name in ("offload_params", "fsdp_offload_params"))
        yield ConfigChange("fsdp_config", {"engine.name": "fsdp", "engine.offload": offloads})
    yield from training_args.convert_engine(options)


def _convert_loggers(options: SourceOptions) -> Iterator[ConfigChange]:
    telling = {"wandb": "wandb_project", "tensorboard": "use_tensorboard", "mlflow": "mlflow_experiment_name"}
    chosen = [
        name for name, option in telling.items() if options.take(f"use_{name}", bool) or options.take(option, object)
    ]
    yield from training_args.convert_reporting(options, chosen)
    for name in chosen:
        yield from options.take_renamed(AXOLOTL.get(name, {}), {})
