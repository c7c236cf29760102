"""Converts a training config of Axolotl."""

from collections.abc import Iterator

from pydantic import NonNegativeFloat

from harness.core.settings.base import Names
from harness.importers import reasons, training_args, trl_grpo
from harness.importers.dataset_entries import convert_entry, to_data_keys
from harness.importers.options import PLACEHOLDER, ConfigChange, SourceOptions
from harness.settings.option_map import AXOLOTL, TRL

ALIASES = {"per_device_train_batch_size": "micro_batch_size", "optim": "optimizer", "lr_scheduler_type": "lr_scheduler"}
"""Axolotl's names for options of transformers."""
DEFAULTS = {"num_epochs": 1, "sequence_len": 512, "seed": 42}
PREFERENCE_LOSSES = {"dpo": "sigmoid", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
Entries = list[dict[str, object]]


def convert(options: SourceOptions, devices: int) -> Iterator[ConfigChange]:
    options.alias(ALIASES)
    options.unnest("trl")
    kind = options.take("rl", str, "sft")
    yield from _convert_stage(options, kind)
    yield from _convert_model(options)
    yield from _convert_method(options)
    yield from _convert_data(options)
    yield from training_args.convert_optimizer(options)
    group_size = trl_grpo.get_group_size(options) if kind in ("grpo", "gdpo") else 1
    yield from training_args.convert_batch_size(options, devices, default=1, group_size=group_size)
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
    kinds = {entry.get("type") == "completion" for entry in options.take("datasets", Entries, [])}
    if kind == "sft" and options.take("reward_model", bool):
        kind = "rm"
    elif kind == "sft" and ("pretraining_dataset" in options or kinds == {True}):
        kind = "pt"
    yield ConfigChange("rl", {"stage.name": kind})
    yield from options.take_renamed(AXOLOTL.get(kind, {}), {})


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
        named = options.take("lora_target_modules", Names, [])
        takes_all = options.take("lora_target_linear", bool) or named == ["all-linear"]
        yield ConfigChange("lora_target_modules", {"method.target": ["all"] if takes_all or not named else named})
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
        yield ConfigChange("test_datasets", {"data.eval_source": convert_entry(held_out[0], "test_datasets", options)})
    if options.take("excess_length_strategy", str, "drop") == "drop":
        yield ConfigChange("excess_length_strategy", {"data.overlong": "drop"})


def _convert_execution(options: SourceOptions) -> Iterator[ConfigChange]:
    bf16 = options.take("bf16", bool | str, "auto")
    fp16 = options.take("fp16", bool)
    if bf16 != "auto":
        yield ConfigChange("bf16", {"train.precision": "bf16" if bf16 else "fp16" if fp16 else "fp32"})
    if options.take("gradient_checkpointing", bool | str):
        yield ConfigChange("gradient_checkpointing", {"train.gradient_checkpointing": True})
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
