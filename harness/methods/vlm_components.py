"""The training of a VLM's components. `method.parts` decides how the vision encoder and the projector train."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from harness.core.errors import UserError
from harness.core.settings.method import MethodSettings
from harness.models.adapters.constants import ADAPTER_PARAMETER
from harness.models.introspection import LINEAR_TYPES, get_decoder, get_vocabulary_module_names, is_within
from harness.models.policy import Policy
from harness.models.settings import QuantizationSettings
from harness.models.vlm.families import VLM_FAMILIES
from harness.models.vlm.vision_encoders import get_component, get_vision_module_names


def get_component_modes(settings: MethodSettings, policy: Policy) -> dict[str, str]:
    """Returns how each component trains: `frozen`, `full`, `lora` or `method`."""
    parts = settings.parts
    if not policy.is_vlm:
        return {"language_model": "method"}
    is_pretrained_vlm = not hasattr(policy.lm.config, "joined")
    connector = parts.connector or ("frozen" if settings.supports_vlm_adapters and is_pretrained_vlm else "full")
    return {"language_model": parts.language_model, "tower": parts.tower, "connector": connector}


def get_modules_in_mode(mode: str, settings: MethodSettings, policy: Policy) -> list[str]:
    """Returns the names of the outermost modules that train in the given mode, apart from what the method trains."""
    lm = policy.lm
    modes = get_component_modes(settings, policy)
    names = list(get_vision_module_names(lm, settings.parts.tower_from_layer)) if modes.get("tower") == mode else []
    if modes.get("connector") == mode:
        names.append(VLM_FAMILIES[lm.config.model_type].connector)
    if modes["language_model"] == mode:
        names += [
            name for name, module in lm.named_modules() if module in (get_decoder(lm), lm.get_output_embeddings())
        ]
    if mode == "full" and (settings.parts.embeddings or policy.new_token_ids):
        embedding, *head = get_vocabulary_module_names(lm)
        names += [embedding, *head] if policy.new_token_ids else [embedding]
    return names


def find_linear_layers_in(names: list[str], lm: PreTrainedModel) -> list[str]:
    return [name for name, module in lm.named_modules() if isinstance(module, LINEAR_TYPES) and is_within(name, names)]


def find_parameter_owners(name: str, module: nn.Module) -> Iterator[str]:
    """Yields the outermost modules that have parameters of their own. Wrapping these keeps a stack of layers intact."""
    if any(True for _ in module.parameters(recurse=False)):
        yield name
    else:
        for own_name, child in module.named_children():
            yield from find_parameter_owners(f"{name}.{own_name}", child)


def check_components(settings: MethodSettings, meta_model: Policy) -> None:
    """Raises `UserError` if `method.parts` does not suit the model."""
    parts = settings.parts
    modes = get_component_modes(settings, meta_model)
    if not meta_model.is_vlm:
        if parts.given:
            raise UserError(f"method.parts.{parts.given[0]} is for a VLM. Remove it, or use model=tinyllava.")
        return
    has_connector = any(
        get_component(meta_model.lm, name) == "connector" for name, _ in meta_model.lm.named_parameters()
    )
    if meta_model.source.expansion.vlm and has_connector and modes["connector"] != "full":
        raise UserError(
            f"method.parts.connector={modes['connector']}: a new projector is random, so it trains in full."
        )
    if (parts.tower_from_layer or 0) >= 0 and modes["tower"] != "frozen":
        layers = list(get_vision_module_names(meta_model.lm, parts.tower_from_layer or 0))
        if not layers and (parts.tower_from_layer is not None or modes["tower"] == "lora"):
            raise UserError(
                "The features come from below the vision encoder's layers that would train. Lower "
                "method.parts.tower_from_layer, or raise model.vision.layer."
            )


def check_quantized_components(
    quantization: QuantizationSettings, settings: MethodSettings, meta_model: Policy
) -> None:
    """Raises `UserError` if a component that is to be quantized does not exist, or trains in full."""
    if not quantization.bits:
        return
    modes = get_component_modes(settings, meta_model)
    for part in quantization.parts:
        if part not in modes:
            raise UserError("model.quantization.parts is for a VLM. Remove it.")
        has_frozen_layers = part == "tower" and settings.parts.tower_from_layer is not None
        if modes[part] == "full" and not has_frozen_layers:
            raise UserError(f"model.quantization.parts has {part}, which trains in full. Remove it.")


def set_trainable_components(settings: MethodSettings, policy: Policy) -> None:
    """Sets which parameters of a VLM require gradients, after the method has adapted it."""
    if policy.adapter:
        _freeze_components_without_adapter(policy)
    else:
        _apply_component_modes(settings, policy)


def _apply_component_modes(settings: MethodSettings, policy: Policy) -> None:
    modes = get_component_modes(settings, policy)
    full_modules = get_modules_in_mode("full", settings, policy)
    trained = {parameter for name in full_modules for parameter in policy.lm.get_submodule(name).parameters()}
    for name, parameter in policy.lm.named_parameters():
        if parameter in trained or modes[get_component(policy.lm, name)] != "method":
            parameter.requires_grad_(parameter in trained and not name.endswith("mask_token"))  # DINOv2's is never read
    if policy.input_embedder.newline is not None:
        policy.input_embedder.newline.requires_grad_(modes["connector"] == "full")


def _freeze_components_without_adapter(policy: Policy) -> None:
    """Undoes `method.bias=all` in components that have no adapter.

    The image newline vector is not a module, so an adapter cannot hold it. It trains only if the base is saved too.
    """
    adapted = get_adapted_components(policy)
    for name, parameter in policy.lm.named_parameters():
        if (part := get_component(policy.lm, name)) != "language_model" and part not in adapted:
            parameter.requires_grad_(False)
    if policy.input_embedder.newline is not None:
        policy.input_embedder.newline.requires_grad_(adapted.get("connector") == "full" and bool(policy.source.vlm))


def get_adapted_components(policy: Policy) -> dict[str, str]:
    """Returns `lora` or `full` for each component that the attached adapter has weights for."""
    modes: dict[str, str] = {}
    for name in filter(ADAPTER_PARAMETER.search, dict(policy.lm.named_parameters())):
        part = get_component(policy.lm, name)
        modes[part] = "lora" if ".lora_" in name else modes.get(part, "full")
    return modes
