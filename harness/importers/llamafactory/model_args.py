"""Converts LLaMA-Factory's options for the model, the fine-tuning method and the stage."""

from collections.abc import Iterator
from typing import Literal

from harness.core.settings.base import SCRATCH, Names
from harness.importers.llamafactory.key_map import DEFAULTS, EARLIER_DEFAULTS
from harness.importers.options import PLACEHOLDER, ConfigChange, SourceOptions
from harness.settings.option_map import LLAMA_FACTORY

StageName = Literal["pt", "sft", "rm", "dpo", "kto", "ppo"]
GENERIC_TEMPLATES = {"default": "plain", "alpaca": "plain", "empty": "plain", "vanilla": "plain", "vicuna": "llava"}
"""The nearest built-in chat template for each of LLaMA-Factory's templates that belong to no model."""


def get_stage(options: SourceOptions) -> str:
    """Returns the name of the stage, which is the same in both tools."""
    return str(options.take("stage", StageName, "sft"))


def convert_model(options: SourceOptions) -> Iterator[ConfigChange]:
    """Converts the model, its adapters, its new tokens and its chat template."""
    prefix = SCRATCH if options.take("train_from_scratch", bool) else ""
    yield ConfigChange("model_name_or_path", {"model.name": prefix + options.take_model_name("model_name_or_path")})
    yield from _convert_adapters(options, "adapter_name_or_path", "model.adapters")
    names = [name for name in ("add_tokens", "add_special_tokens", "new_special_tokens") if name in options]
    if tokens := [token for name in names for token in options.take(name, Names)]:
        yield ConfigChange(", ".join(names), {"model.new_tokens": tokens})
    if options.take("quantization_method", str, "bnb") not in ("bnb", "bitsandbytes"):
        options.note("quantization_method", "bitsandbytes is used instead")
    yield from _convert_template(options)
    switches = {name: options.take(name, bool) for name in ("enable_thinking", "preserve_thinking")}
    if given := {name: value for name, value in switches.items() if value is not None}:
        yield ConfigChange(", ".join(given), {"model.chat_template_kwargs": given})


def _convert_template(options: SourceOptions) -> Iterator[ConfigChange]:
    name = options.take("template", str)
    hint = "`harness preview` shows it"
    if name in GENERIC_TEMPLATES:
        nearest = GENERIC_TEMPLATES[name]
        options.note("template", f"The nearest built-in chat template, {nearest}, is worded differently. {hint}")
        yield ConfigChange("template", {"model.chat_template": nearest})
    elif name:
        options.note("template", f"The tokenizer's chat template replaces {name}, or plain if it has none. {hint}")


def _convert_adapters(options: SourceOptions, option: str, key: str) -> Iterator[ConfigChange]:
    if names := options.take(option, Names):
        yield ConfigChange(option, {key: [options.resolve_name(option, name) for name in names]})


def convert_stage(options: SourceOptions) -> Iterator[ConfigChange]:
    """Converts the stage, with its reward model and its reference model."""
    stage = get_stage(options)
    if stage == "ppo":
        if "reward_model" in options:
            reward_model = options.take_model_name("reward_model")
        else:
            options.note("reward_model", "It is not set. Fill in stage.reward_model")
            reward_model = PLACEHOLDER
        yield ConfigChange("stage", {"stage.name": stage, "stage.reward_model": reward_model})
        yield from _convert_adapters(options, "reward_model_adapters", "stage.reward_adapters")
    else:
        yield ConfigChange("stage", {"stage.name": stage})
    if "ref_model" in options:
        yield ConfigChange("ref_model", {"stage.ref_model": options.take_model_name("ref_model")})
    elif "adapter_name_or_path" in options and stage in ("dpo", "kto", "ppo"):
        options.note("ref_model", "The reference model includes the adapters. For the base model, set stage.ref_model")
    yield from _convert_adapters(options, "ref_model_adapters", "stage.ref_adapters")


def _get_finetuning_type(options: SourceOptions) -> str:
    return str(options.take("finetuning_type", str, "lora"))


def _get_optimizer_methods(options: SourceOptions) -> list[str]:
    """Returns which of GaLore and BAdam are on. They are flags in LLaMA-Factory, and methods in the harness."""
    return [name for name in ("galore", "badam") if options.take(f"use_{name}", bool)]


def convert_method(options: SourceOptions) -> Iterator[ConfigChange]:
    """Converts the choice of method, and which components of a VLM it trains."""
    option = "finetuning_type"
    method = _get_finetuning_type(options)
    if method not in ("lora", "freeze", "full"):
        options.note(option, f"The harness does not have {method}, so LoRA is used instead")
        method = "lora"
    for other in _get_optimizer_methods(options):
        if method in ("freeze", "full"):
            option = f"use_{other}"
            method = other
        else:
            options.note(f"use_{other}", f"It cannot be combined with {method}, in LLaMA-Factory either")
    yield ConfigChange(option, {"method.name": method})
    yield from _convert_vlm_components(options, "lora" if method == "lora" else "full")


def _convert_vlm_components(options: SourceOptions, mode: str) -> Iterator[ConfigChange]:
    if not options.take("freeze_vision_tower", bool, True):
        yield ConfigChange("freeze_vision_tower", {"method.parts.tower": mode})
    if not options.take("freeze_multi_modal_projector", bool, True):
        yield ConfigChange("freeze_multi_modal_projector", {"method.parts.connector": mode})
    elif "freeze_multi_modal_projector" in options and mode == "full":
        yield ConfigChange("freeze_multi_modal_projector", {"method.parts.connector": "frozen"})
    for name in ("train_mm_proj_only", "freeze_language_model"):
        if options.take(name, bool):
            yield ConfigChange(name, {"method.parts.language_model": "frozen"})


def convert_renamed(options: SourceOptions) -> Iterator[ConfigChange]:
    """Converts the options that differ from a key only in name, where they apply to this stage and method."""
    keys: dict[str, str] = {}
    for context in _get_contexts(options):
        keys |= LLAMA_FACTORY.get(context, {})
    for name, key in keys.items():
        if name in EARLIER_DEFAULTS and name not in options:
            current = f"Not set, so it is {DEFAULTS[name]}, as in LLaMA-Factory today"
            options.note(name, f"{current}. In 0.8.2 it was {EARLIER_DEFAULTS[name]}")
        value = options.take(name, object, DEFAULTS.get(name))
        if value is not None:
            yield ConfigChange(name, {key: value})


def _get_contexts(options: SourceOptions) -> list[str]:
    """Returns the sections of `LLAMA_FACTORY` that apply."""
    finetuning_type = _get_finetuning_type(options)
    contexts = ["any", get_stage(options), finetuning_type]
    if finetuning_type != "lora":
        contexts += _get_optimizer_methods(options)[:1]
    if options.take("pissa_init", bool):
        contexts.append("pissa")
    if options.take("use_llama_pro", bool):
        contexts.append("llama_pro")
    return contexts
