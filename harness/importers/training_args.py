"""Converts the options that other trainers inherit from transformers' `TrainingArguments`."""

import math
from collections.abc import Iterator, Sequence

from pydantic import NonNegativeFloat, PositiveInt

from harness.core.settings.base import Names
from harness.importers.options import ConfigChange, SourceOptions, read_json_object, validate_value
from harness.tracking.settings import LOGGER_SEPARATOR

OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw_8bit"),
    **{name: name for name in ("paged_adamw_8bit", "adafactor", "sgd", "muon")},
}
LOGGERS = ("wandb", "tensorboard", "mlflow")
SCHEDULES = {
    **{name: name for name in ("linear", "cosine", "constant")},
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
    "inverse_sqrt": "noam",
}


def convert_batch_size(
    options: SourceOptions, devices: int, default: int = 8, group_size: int = 1, default_accumulation: int = 1
) -> Iterator[ConfigChange]:
    """Converts the batch size per device and gradient accumulation to a global batch size, and the step limit.

    `group_size` is the number of the other trainer's examples that count as one here.
    """
    per_device = options.take("per_device_train_batch_size", PositiveInt, default)
    accumulation_steps = options.take("gradient_accumulation_steps", PositiveInt, default_accumulation)
    batch_size = per_device * accumulation_steps * devices
    prompts = "" if group_size == 1 else f" completions, which are {max(1, batch_size // group_size)} prompts"
    assumed = "1 device" if devices == 1 else f"{devices} devices"
    options.note(
        "per_device_train_batch_size",
        f"Assuming {assumed}, train.batch_size is {per_device} per device x {accumulation_steps} accumulation steps x "
        f"{devices} = {batch_size}{prompts}. Use --devices for another number",
    )
    yield ConfigChange("per_device_train_batch_size", {"train.batch_size": max(1, batch_size // group_size)})
    max_steps = options.take("max_steps", int, -1)
    if max_steps > 0:
        yield ConfigChange("max_steps", {"train.max_steps": max_steps})


def convert_optimizer(options: SourceOptions) -> Iterator[ConfigChange]:
    """Converts the optimizer, its betas and gradient clipping."""
    requested = options.take("optim", str, "adamw_torch")
    nearest = "adamw_8bit" if requested.endswith(("4bit", "8bit")) else "adamw"  # which keeps the state small
    if requested not in OPTIMIZERS:
        options.note("optim", f"The harness does not have {requested}, so {nearest} is used instead")
    if options.take("use_muon", bool):
        yield ConfigChange("use_muon", {"optimizer.name": "muon"})
    else:
        yield ConfigChange("optim", {"optimizer.name": OPTIMIZERS.get(requested, nearest)})
    if "adam_beta1" in options or "adam_beta2" in options:
        betas = [options.take("adam_beta1", float, 0.9), options.take("adam_beta2", float, 0.999)]
        yield ConfigChange("adam_beta1, adam_beta2", {"optimizer.betas": betas})
    if "max_grad_norm" in options:
        yield ConfigChange("max_grad_norm", {"train.max_grad_norm": options.take("max_grad_norm", float) or None})


def convert_schedule(options: SourceOptions, default_lr: float, default: str = "linear") -> Iterator[ConfigChange]:
    """Converts the learning rate schedule, its warm-up and its minimum."""
    requested = options.take("lr_scheduler_type", str, default)
    if requested not in SCHEDULES:
        options.note("lr_scheduler_type", f"The harness does not have {requested}, so linear is used instead")
    yield ConfigChange("lr_scheduler_type", {"schedule.name": SCHEDULES.get(requested, "linear")})
    for name in ("warmup_ratio", "warmup_steps"):
        if not options.take(name, NonNegativeFloat):
            continue
        if requested == "constant":
            options.note(
                name, "The constant schedule of transformers ignores it. Set schedule.warmup to have a warm-up"
            )
        else:
            yield ConfigChange(name, {"schedule.warmup": options.take(name, int | float)})
    for name, value in options.take("lr_scheduler_kwargs", dict[str, object], {}).items():
        option = f"lr_scheduler_kwargs.{name}"
        peak_lr = options.take("learning_rate", float, default_lr)
        if scale := {"min_lr": 1, "min_lr_rate": peak_lr}.get(name):
            yield ConfigChange(option, {"schedule.min_lr": validate_value(value, float, option) * scale})
        else:
            options.note(option, "The harness's schedules have no such setting")


def convert_engine(options: SourceOptions) -> Iterator[ConfigChange]:
    """Converts the FSDP and DeepSpeed options."""
    if sharding := options.take("fsdp", bool | Names):
        yield ConfigChange("fsdp", {"engine.name": "fsdp", "engine.offload": "offload" in str(sharding)})
    config = _read_deepspeed_config(options)
    if config is None:
        return
    zero = validate_value(config.get("zero_optimization", {}), dict[str, object], "deepspeed: zero_optimization")
    stage = validate_value(zero.get("stage", 0), int, "deepspeed: zero_optimization.stage")
    yield ConfigChange("deepspeed", {"engine.name": f"zero{stage}" if stage else "ddp"})
    offloads = [zero.get(name) or {} for name in ("offload_optimizer", "offload_param")]
    offloads = validate_value(offloads, list[dict], "deepspeed: offload")
    if any(offload.get("device", "none") != "none" for offload in offloads):
        yield ConfigChange("deepspeed", {"engine.offload": True})
    options.note("deepspeed", "Only its ZeRO stage and CPU offloading are used. The harness sets everything else")


def _read_deepspeed_config(options: SourceOptions) -> dict[str, object] | None:
    given = options.take("deepspeed", str | dict[str, object])
    if not isinstance(given, str):
        return given or None
    file = options.find(given)
    if not file:
        options.note("deepspeed", f"There is no {given} here. Set engine=zero1, zero2 or zero3, as its stage says")
        return None
    return read_json_object(file)


def convert_intervals(options: SourceOptions, eval_default: str = "no") -> Iterator[ConfigChange]:
    """Converts how often a run logs, evaluates and saves."""
    yield from _convert_interval(options, "logging_steps", "train.log_every")
    strategy = "evaluation_strategy" if "evaluation_strategy" in options else "eval_strategy"
    if _uses_steps(options, strategy, eval_default):
        yield from _convert_interval(
            options, "eval_steps" if "eval_steps" in options else "logging_steps", "train.eval_every"
        )
    if _uses_steps(options, "save_strategy", "steps"):
        yield from _convert_interval(options, "save_steps", "train.save_every")
    if "save_steps" in options or "save_total_limit" in options:
        yield ConfigChange(
            "save_total_limit", {"train.keep_checkpoints": options.take("save_total_limit", int) or None}
        )


def _uses_steps(options: SourceOptions, name: str, default: str) -> bool:
    strategy = options.take(name, bool | str, default)  # YAML reads a bare `no` as false
    if strategy not in ("steps", "no", False):
        options.note(name, "The harness's intervals are in steps. `harness plan` shows how many an epoch has")
    return bool(strategy == "steps")


def _convert_interval(options: SourceOptions, name: str, key: str) -> Iterator[ConfigChange]:
    """Converts a number of steps, or a fraction of the run if the value is below 1."""
    every = options.take(name, NonNegativeFloat)
    steps = options.take("max_steps", int, -1)
    if every and every < 1 and steps <= 0:
        options.note(name, f"It is a fraction of a run whose length is not known yet. Set {key} in steps")
    elif every:
        yield ConfigChange(name, {key: math.ceil(every * steps) if every < 1 else int(every)})


def convert_reporting(options: SourceOptions, default: Sequence[str]) -> Iterator[ConfigChange]:
    """Converts the logger, and the choice of the best checkpoint."""
    services = set(options.take("report_to", Names, default))
    if others := sorted(services - {*LOGGERS, "none", "all"}):
        options.note("report_to", f"The harness logs to W&B, TensorBoard and MLflow, not to {', '.join(others)}")
    chosen = [name for name in LOGGERS if name in services or (name == "wandb" and "all" in services)]
    yield ConfigChange("report_to", {"logger.name": LOGGER_SEPARATOR.join(chosen) or "none"})
    if options.take("load_best_model_at_end", bool):
        yield ConfigChange("load_best_model_at_end", {"eval.keep": "best"})
    if options.take("metric_for_best_model", str, "loss") not in ("loss", "eval_loss"):
        options.note("metric_for_best_model", "The harness's metrics have other names. Set eval.monitor")
    if options.take("greater_is_better", bool):
        options.note("greater_is_better", "It follows from eval.monitor, or set eval.mode")
