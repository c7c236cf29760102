"""Finds a model's modules, by what they are or by the names that users give."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from harness.core.errors import UserError, not_one_of
from harness.models.families import get_family

LINEAR_TYPES = (nn.Linear, Conv1D)
M = TypeVar("M", bound=nn.Module)


def get_transformers(lm: PreTrainedModel) -> list[PreTrainedModel]:
    """Returns the transformers in a policy's `lm`. An embedding model may have one for each route, or none."""
    return list(lm.values()) if isinstance(lm, nn.ModuleDict) else [lm]


def is_multimodal(lm: PreTrainedModel) -> bool:
    """Returns whether the model has other parts around its language model, whether or not they are used."""
    return lm.config.get_text_config() is not lm.config and not isinstance(lm, nn.ModuleDict)


def get_base_model(lm: PreTrainedModel) -> PreTrainedModel:
    """Returns the model without its head. Llama 4's `base_model` is the whole model, and its `model` is the rest."""
    base = lm.base_model
    return getattr(lm, "model", lm) if base is lm else base


def get_decoder(lm: PreTrainedModel) -> PreTrainedModel:
    """Returns the language model's layers with their embedding. ModernBERT's own `get_decoder` gives its head."""
    decoder = lm.get_decoder()
    return decoder if isinstance(decoder, PreTrainedModel) else get_base_model(lm)


def get_input_embeddings(lm: PreTrainedModel) -> list[nn.Embedding]:
    return [model.get_input_embeddings() for model in get_transformers(lm)]


def get_lm_heads(lm: PreTrainedModel) -> list[nn.Linear]:
    return [head for model in get_transformers(lm) if (head := model.get_output_embeddings()) is not None]


def get_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Returns the layers of the classes that the model declares as its blocks, or else its largest list of modules."""
    block_classes = set(model._no_split_modules or ())
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    declared = [layer for stack in stacks for layer in stack if type(layer).__name__ in block_classes]
    return declared or list(max(stacks, key=lambda stack: len(list(stack.parameters())), default=()))


def get_linear_layers(lm: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """Returns the decoder's linear layers by name, without the head, routers, and layers that are never called."""
    models = get_transformers(lm)
    unwanted = filter(None, (*get_lm_heads(lm), *(getattr(model, "pooler", None) for model in models)))
    inside = {module for model in models for module in get_decoder(model).modules()}
    inside -= {module for part in unwanted for module in part.modules()}
    return {
        name: module
        for name, module in lm.named_modules()
        if isinstance(module, LINEAR_TYPES) and module in inside
        # DeepSeek-V4's grouped layer is a block-diagonal matmul, although its class derives from Linear.
        if not type(module).__name__.endswith(("Router", "GroupedLinear")) and not is_read_directly(lm, name)
    }


def is_read_directly(lm: PreTrainedModel, name: str) -> bool:
    """Returns whether a layer is never called, because Mamba's kernel reads its weights."""
    parent, _, own_name = name.rpartition(".")
    return own_name in ("out_proj", "dt_proj", "x_proj") and "Mixer" in type(lm.get_submodule(parent)).__name__


def get_batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


def get_running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers of the BatchNorm layers, which are the only buffers that training changes."""
    return {key: buffer for name, norm in get_batch_norms(model).items() for key, buffer in norm.named_buffers(name)}


def get_layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Returns a config for each layer. Gemma 4's differ, and its own config raises an error for `head_dim`."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 0)


def get_expert_tensors(lm: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Returns, by name, the 3-D parameters that each stack the weights of a layer's experts."""
    listed = get_family(lm.config).expert_tensors
    stacked = {name: tensor for name, tensor in lm.named_parameters() if tensor.ndim == 3}
    if listed is None:
        return {name: tensor for name, tensor in stacked.items() if "expert" in name}
    return {name: tensor for name, tensor in stacked.items() if set(name.split(".")).intersection(listed)}


def has_fused_experts(lm: PreTrainedModel) -> bool:
    return bool(get_expert_tensors(lm))


def is_tied(lm: PreTrainedModel) -> bool:
    """Returns whether the head shares its weight with the input embedding."""
    return any(head.weight is lm.get_input_embeddings().weight for head in get_lm_heads(lm))


def get_layer_stacks(lm: PreTrainedModel) -> dict[str, nn.ModuleList]:
    """Returns the list of layers of each transformer, by name."""
    stacks = [get_decoder_layers(model)[1] for model in get_transformers(lm)]
    return {name: module for name, module in lm.named_modules() if module in stacks}


def get_decoder_layers(lm: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """Returns the name of the decoder's list of layers, and the list."""
    inside = set(get_decoder(lm).modules())
    count = lm.config.get_text_config().num_hidden_layers
    for name, module in lm.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and module in inside:
            return name, module
    raise UserError(
        f"model.name: a {lm.config.model_type} model has no single stack of layers. Use method=full or lora."
    )


def get_vocabulary_module_names(lm: PreTrainedModel) -> list[str]:
    """Returns the names of the input embedding and the head."""
    modules = (*get_input_embeddings(lm), *get_lm_heads(lm))
    return [name for name, module in lm.named_modules() if module in modules]


def get_untied_head_parameters(lm: PreTrainedModel) -> set[nn.Parameter]:
    """Returns the parameters of the head that it does not share with the input embedding."""
    return set(lm.get_output_embeddings().parameters()) - set(lm.get_input_embeddings().parameters())


def filter_with_parameters(modules: Iterable[tuple[str, M]]) -> dict[str, M]:
    """Keeps the named modules that contain a parameter, except the root."""
    return {name: module for name, module in modules if name and any(True for _ in module.parameters())}


def match_modules(key: str, entries: list[str], modules: Mapping[str, object]) -> list[str]:
    """Returns the names that match one of the entries. An entry without a match is an error in the setting `key`."""
    for entry in entries:
        try:
            matches = filter_names([entry], modules)
        except re.error as error:
            raise UserError(f"{key}: {entry} is not a valid regular expression: {error}.") from None
        if not matches and _is_regex(entry) and modules:
            raise UserError(f"{key}: the regular expression {entry} matches no whole name, such as {max(modules)}.")
        if not matches:
            endings = {name.rpartition(".")[2] for name in modules}
            raise UserError(not_one_of(key, entry, [word for word in endings if not word.isdigit()]))
    return filter_names(entries, modules)


def filter_names(entries: Collection[str], names: Iterable[str]) -> list[str]:
    """Keeps the names that match an entry, which is a suffix or a regular expression, as in PEFT.

    A suffix matches whole parts, so `norm` does not match `input_layernorm`. A regular expression matches a whole name.
    """
    endings = tuple(f".{entry}" for entry in entries)
    patterns = [re.compile(entry) for entry in entries if _is_regex(entry)]
    return [name for name in names if f".{name}".endswith(endings) or any(each.fullmatch(name) for each in patterns)]


def _is_regex(entry: str) -> bool:
    """No module has one of these signs in its name."""
    return not set(entry).isdisjoint("\\[({|*+?^$")


def is_within(name: str, ancestors: Iterable[str]) -> bool:
    """Returns whether a module or parameter is one of the ancestors, or lies inside one."""
    return f"{name}.".startswith(tuple(f"{ancestor}." for ancestor in ancestors))
