"""Converts a YAML file for TRL's command line, such as `trl sft --config FILE`."""

import re
from collections.abc import Iterator
from pathlib import Path

from harness.core.errors import UserError
from harness.core.settings.base import Names
from harness.importers import common_options, reasons, training_args, trl_grpo
from harness.importers.dataset_entries import convert_entry, to_data_keys
from harness.importers.options import PLACEHOLDER, ConfigChange, SourceOptions
from harness.settings.option_map import TRL

LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "grpo": 1e-6, "rloo": 1e-6}
"""TRL's default for each of its commands."""
DEFAULTS = {"seed": 42, "max_length": 1024, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
TELLING_OPTIONS = {
    "sft": ("dataset_text_field", "packing", "assistant_only_loss", "completion_only_loss"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "grpo": ("reward_funcs", "num_generations", "max_completion_length"),
}
DPO_LOSSES = ("sigmoid", "hinge", "ipo")
ACCELERATE_ENGINES = {"fsdp1": "fsdp", "fsdp2": "fsdp", **{name: name for name in ("zero1", "zero2", "zero3")}}


def convert(options: SourceOptions, devices: int, command: str | None, file: Path) -> Iterator[ConfigChange]:
    command = command or _guess_command(options, file)
    samples = command in ("grpo", "rloo")
    group_size = trl_grpo.get_group_size(options, is_rloo=command == "rloo") if samples else 1
    yield from (
        trl_grpo.convert_grpo(options, is_rloo=command == "rloo") if samples else _convert_stage(options, command)
    )
    yield ConfigChange("model_name_or_path", {"model.name": options.take_model_name("model_name_or_path")})
    yield from _convert_method(options)
    yield from _convert_data(options)
    yield from training_args.convert_optimizer(options)
    yield from training_args.convert_batch_size(options, devices, group_size=group_size)
    keys = TRL["any"] | ({} if samples else TRL["fixed_completions"])
    yield from options.take_renamed(keys, DEFAULTS | {"learning_rate": LEARNING_RATES[command]})
    yield from training_args.convert_schedule(options, LEARNING_RATES[command])
    yield from _convert_execution(options)
    yield from training_args.convert_intervals(options)
    yield from training_args.convert_reporting(options, ["none"])


def explain_unread(name: str) -> str:
    return reasons.explain_unread(name, TRL)


def _guess_command(options: SourceOptions, file: Path) -> str:
    """TRL's files do not say which trainer reads them, but their names or their options usually show it."""
    named = set(re.findall("[a-z]+", file.stem.lower())) & LEARNING_RATES.keys()
    shown = {command for command, names in TELLING_OPTIONS.items() if any(name in options for name in names)}
    for candidates in (named, shown):
        if len(candidates) == 1:
            options.note("--stage", f"The file is taken to be for `trl {min(candidates)}`")
            return min(candidates)
    raise UserError(f"{file} does not show which of TRL's trainers it is for. Add --stage {'|'.join(LEARNING_RATES)}.")


def _convert_stage(options: SourceOptions, command: str) -> Iterator[ConfigChange]:
    yield ConfigChange("stage", {"stage.name": "rm" if command == "reward" else command})
    yield from options.take_renamed(TRL.get(command, {}), {})
    if command == "sft":
        chosen = [options.take(name, bool) for name in ("assistant_only_loss", "completion_only_loss")]
        if chosen[1] is False and not chosen[0]:
            yield ConfigChange("completion_only_loss", {"stage.train_on_prompt": True})
        elif not any(chosen):
            options.note(
                "assistant_only_loss",
                "Only the assistant's turns are trained. For every token of `messages`, as in TRL, set "
                "stage.train_on_prompt=true. For plain text, use stage=pt",
            )
    if command == "dpo":
        first, *others = options.take("loss_type", Names, []) or ["sigmoid"]
        if others or first not in DPO_LOSSES:
            options.note("loss_type", f"The harness takes one of {', '.join(DPO_LOSSES)}, or a plug-in's loss")
        yield ConfigChange("loss_type", {"stage.loss": first if first in DPO_LOSSES else "sigmoid"})


def _convert_method(options: SourceOptions) -> Iterator[ConfigChange]:
    uses_peft = options.take("use_peft", bool)
    yield ConfigChange("use_peft", {"method.name": "lora" if uses_peft else "full"})
    if uses_peft:
        yield from options.take_renamed(TRL["lora"], DEFAULTS)
        targets = common_options.take_lora_targets(options)
        if not targets:
            options.note("lora_target_modules", "Not set, so it is q_proj and v_proj, as PEFT has it for most models")
        yield ConfigChange("lora_target_modules", {"method.target": targets or ["q_proj", "v_proj"]})
    for bits in (4, 8):
        if options.take(f"load_in_{bits}bit", bool):
            yield ConfigChange(f"load_in_{bits}bit", {"model.quantization.bits": bits})
            yield from options.take_renamed(TRL["quantized"], {"use_bnb_nested_quant": False} if bits == 4 else {})


def _convert_data(options: SourceOptions) -> Iterator[ConfigChange]:
    entries = options.take("datasets", list[dict[str, object]], [])
    option = "datasets" if entries else "dataset_name"
    if not entries:
        if option not in options:
            options.note(option, "It is not set. Fill in data.path")
        own = {"path": "dataset_name", "name": "dataset_config", "split": "dataset_train_split"}
        entries = [{key: options.take(name, str, PLACEHOLDER if key == "path" else None) for key, name in own.items()}]
    text_column = {"field": options.take("dataset_text_field", str)}
    yield ConfigChange(option, to_data_keys([convert_entry(entry | text_column, option, options) for entry in entries]))
    validates = options.take("eval_strategy", bool | str, "no") not in ("no", False)
    if size := options.take("test_split_size", float):
        yield ConfigChange("test_split_size", {"data.eval_fraction": size})
    elif validates and option == "dataset_name":
        yield ConfigChange("dataset_test_split", {"data.eval_split": options.take("dataset_test_split", str, "test")})


def _convert_execution(options: SourceOptions) -> Iterator[ConfigChange]:
    """TRL computes in bf16 unless it is told otherwise."""
    if options.take("fp16", bool):
        yield ConfigChange("fp16", {"train.precision": "fp16"})
    if options.take("bf16", bool) is False and not options.take("fp16", bool):
        yield ConfigChange("bf16", {"train.precision": "fp32"})
    yield from options.take_renamed({"gradient_checkpointing": "train.gradient_checkpointing"}, {})
    yield from common_options.convert_activation_offloading(options)
    yield from training_args.convert_engine(options)
    if engine := ACCELERATE_ENGINES.get(options.take("accelerate_config", str)):
        yield ConfigChange("accelerate_config", {"engine.name": engine})
    elif "accelerate_config" in options:
        options.note("accelerate_config", "A run uses every visible GPU, and `engine` chooses the sharding")
