"""Converts a training config of LLaMA-Factory."""

from collections.abc import Iterator
from pathlib import Path

from harness.core.errors import UserError, did_you_mean
from harness.importers import training_args
from harness.importers.llamafactory import datasets, model_args
from harness.importers.llamafactory.key_map import DEFAULTS, UNMAPPED
from harness.importers.options import ConfigChange, SourceOptions
from harness.importers.reasons import find_reason
from harness.settings.option_map import LLAMA_FACTORY

CONDITIONAL_OPTIONS = ("eval_steps", "save_steps", "reward_model", "reward_model_adapters")
"""These are read only if other options call for them."""


def convert(options: SourceOptions, devices: int, file: Path) -> Iterator[ConfigChange]:
    if not options.take("do_train", bool, "dataset" in options or "tokenized_path" in options):
        raise UserError(f"{file} does not train. For its job, see `harness chat`, `harness export` or `harness eval`.")
    yield from model_args.convert_stage(options)
    yield from model_args.convert_method(options)
    yield from model_args.convert_model(options)
    yield from datasets.convert_data(options)
    yield from training_args.convert_optimizer(options)
    yield from _convert_precision(options)
    yield from training_args.convert_batch_size(options, devices)
    yield from model_args.convert_renamed(options)
    yield from training_args.convert_schedule(options, DEFAULTS["learning_rate"])
    yield from training_args.convert_engine(options)
    yield from training_args.convert_intervals(options)
    yield from training_args.convert_reporting(options, ["wandb"])


def _convert_precision(options: SourceOptions) -> Iterator[ConfigChange]:
    """Converts the precision and gradient checkpointing."""
    enabled = [name for name in ("pure_bf16", "bf16", "fp16") if options.take(name, bool)]
    name = enabled[0] if enabled else "fp32"
    yield ConfigChange(name, {"train.precision": name})
    is_off = options.take("disable_gradient_checkpointing", bool, False)
    is_on = options.take("gradient_checkpointing", bool, False) or not is_off
    yield ConfigChange("disable_gradient_checkpointing", {"train.gradient_checkpointing": is_on})


def explain_unread(name: str) -> str:
    """Returns the reason why no converter has read an option."""
    if reason := find_reason(name, UNMAPPED):
        return reason
    if contexts := [context for context, names in LLAMA_FACTORY.items() if name in names]:
        return f"It is only for {' and '.join(contexts)}, in LLaMA-Factory too"
    if name in CONDITIONAL_OPTIONS:
        return "The file's other options leave it without effect"
    known = [option for names in LLAMA_FACTORY.values() for option in names]
    return f"The harness has no such setting.{did_you_mean(name, known)}".removesuffix(".")
