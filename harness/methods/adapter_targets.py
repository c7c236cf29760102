"""Finding the modules that an adapter goes on, and those that train in full beside it."""

from contextlib import nullcontext

from accelerate import init_empty_weights
from peft import PeftConfig
from torch import nn

from harness.core.errors import UserError, first_line
from harness.methods.layer_selection import select_layers
from harness.methods.settings import ALL, AdapterSettings
from harness.methods.vlm_components import find_linear_layers_in, find_parameter_owners, get_modules_in_mode
from harness.models.adapters.weight_deltas import attach_adapter
from harness.models.introspection import (
    LINEAR_TYPES,
    filter_with_parameters,
    get_layer_stacks,
    get_linear_layers,
    get_transformers,
    get_vocabulary_module_names,
    is_read_directly,
    is_tied,
    is_within,
    match_modules,
)
from harness.models.policy import Policy


def check_can_take_adapter(meta_model: Policy) -> None:
    """Raises `UserError` for an embedding model on which sentence-transformers could not load an adapter."""
    if get_transformers(meta_model.lm) != [meta_model.lm]:
        raise UserError(
            "sentence-transformers loads an adapter only on a transformer at the top of a model's folder, and "
            f"{meta_model.source.base.name} has none there. Use method=full or method=freeze."
        )


def attach_checked(policy: Policy, config: PeftConfig) -> None:
    """Attaches the adapter, and turns PEFT's objection to it into a `UserError`."""
    # On a model without weights, the adapter needs none either. Some initialisations fail if only one side has them.
    is_meta = next(policy.lm.parameters()).is_meta
    try:
        with init_empty_weights(include_buffers=False) if is_meta else nullcontext():
            attach_adapter(policy, config)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UserError(f"PEFT rejects these method keys together: {first_line(error)[:300]}") from None


def select_modules_to_save(settings: AdapterSettings, policy: Policy) -> list[str]:
    """Returns the names of the modules that train in full."""
    candidates = _filter_language_model(filter_with_parameters(policy.lm.named_modules()), policy)
    names = match_modules("method.extra_modules", settings.extra_modules, candidates)
    for name in get_modules_in_mode("full", settings, policy):
        names += find_parameter_owners(name, policy.lm.get_submodule(name))
    vocabulary = get_vocabulary_module_names(policy.lm)
    if policy.new_token_ids or (is_tied(policy.lm) and set(names) & set(vocabulary)):
        names += vocabulary
    return list(dict.fromkeys(names))


def select_targets(settings: AdapterSettings, policy: Policy, excluded: list[str], exclusion_key: str) -> list[str]:
    """Returns the names of the layers to adapt, without those that the setting `exclusion_key` lists."""
    adaptable = {
        name: module for name, module in policy.lm.named_modules() if isinstance(module, (*LINEAR_TYPES, nn.Embedding))
    }
    targets = set(find_linear_layers_in(get_modules_in_mode("lora", settings, policy), policy.lm))
    if settings.parts.language_model == "method":
        targets |= _match_target(settings.target, _filter_language_model(adaptable, policy), policy)
    targets -= set(match_modules(exclusion_key, excluded, adaptable))
    return filter_by_layer([name for name in adaptable if name in targets], settings, policy)


def _match_target(target: list[str], modules: dict[str, nn.Module], policy: Policy) -> set[str]:
    names = set(match_modules("method.target", [entry for entry in target if entry != ALL], modules))
    for name in sorted(names):
        if is_read_directly(policy.lm, name):
            raise UserError(
                f"method.target: the model reads the weight of {name} directly, which bypasses an adapter. Remove it."
            )
    return names | set(get_linear_layers(policy.lm)) if ALL in target else names


def _filter_language_model(modules: dict[str, nn.Module], policy: Policy) -> dict[str, nn.Module]:
    return {name: module for name, module in modules.items() if policy.get_component(f"lm.{name}") == "language_model"}


def filter_by_layer(names: list[str], settings: AdapterSettings, policy: Policy) -> list[str]:
    """Drops the names that lie in a layer which `method.layers` does not select."""
    if settings.layers is None and not settings.llama_pro:
        return names
    layers = select_layers(settings, policy.lm).values()
    stacks = get_layer_stacks(policy.lm)
    return [name for name in names if is_within(name, layers) or not is_within(name, stacks)]
