"""Writes a policy's current weights for an inference server: as a plain LoRA adapter, or as a whole model.

All ranks call the functions that take `gather`, and only one of them is given a folder.
"""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from harness.core.errors import UserError, first_line
from harness.models.adapters import pissa
from harness.models.adapters.constants import ADAPTER_PARAMETER
from harness.models.adapters.published_names import get_published_renaming
from harness.models.adapters.quantized_layers import QuantizedLinear, QuantizedStack
from harness.models.adapters.renaming import PEFT_PREFIX
from harness.models.introspection import get_decoder, is_tied
from harness.models.io.fp32_weights import stays_in_fp32
from harness.models.io.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from harness.models.io.writing.full_model import write_full_model
from harness.models.io.writing.parameters import GatherWeights
from harness.models.policy import Policy
from harness.storage.tensors import save_tensors

M = TypeVar("M", bound=nn.Module)
UNSERVED_LORA_OPTIONS = (
    "use_dora", "modules_to_save", "trainable_token_indices", "target_parameters", "lora_bias", "use_bdlora",
)  # fmt: skip
"""The fields of PEFT's config that make an adapter more than two matrices for each linear layer."""


def get_plain_lora_rank(policy: Policy) -> int | None:
    """Returns the highest rank, if all that trains is LoRA on the decoder's linear layers. Otherwise it is None."""
    config = policy.adapter.active_peft_config if policy.adapter else None
    if config is None or config.peft_type != "LORA" or config.bias != "none" or policy.save_info.custom_adapter:
        return None
    if any(getattr(config, option, None) for option in UNSERVED_LORA_OPTIONS):
        return None
    layers = _get_lora_layers(policy)
    decoder = set(get_decoder(policy.lm).modules()) - {policy.lm.get_output_embeddings()}
    are_linear = all(isinstance(layer, LoraLinear) and layer in decoder for layer in layers.values())
    trained = [name for name in policy.ever_trainable_names() if name.startswith("lm.")]
    if not are_linear or not all(map(ADAPTER_PARAMETER.search, trained)):
        return None
    return max(int(layer.r["default"]) for layer in layers.values())


def is_base_unchanged(policy: Policy) -> bool:
    """Returns whether the weights that the policy loaded, apart from its adapter, are those of its base's files."""
    source = policy.source
    if policy.save_info.needs_own_base or policy.save_info.quantized_as or source.scratch_init:
        return False
    stored = source.base.config()
    return bool(stored.get("text_config", stored).get("vocab_size") == getattr(policy.config, "vocab_size", None))


def write_plain_lora(policy: Policy, gather: GatherWeights, folder: Path | None) -> None:
    """Every layer is padded to one rank and has its scale folded into B, which any server then applies rightly."""
    layers = _get_lora_layers(policy)
    names = [name for name, _ in policy.lm.named_parameters("lm") if ADAPTER_PARAMETER.search(name)]
    gathered = {name: tensor.cpu() for name, tensor in gather(names) if folder}
    if not folder:
        return
    fixed = {name: tensor.cpu() for name, tensor in pissa.get_fixed_halves(policy)}
    factors = dict(pissa.join_halves(gathered | fixed))
    rank = max(layer.r["default"] for layer in layers.values())
    state = {}
    for name, layer in layers.items():
        a, b = (factors[f"lm.{name}.lora_{side}.default.weight"].float() for side in "AB")
        state[f"{PEFT_PREFIX}{name}.lora_A.weight"] = nn.functional.pad(a, (0, 0, 0, rank - len(a)))
        state[f"{PEFT_PREFIX}{name}.lora_B.weight"] = (
            nn.functional.pad(b, (0, rank - len(a))) * layer.scaling["default"]
        )
    folder.mkdir()
    renamed = get_published_renaming(policy).tensors(state) if is_base_unchanged(policy) else state
    save_tensors(renamed, folder / ADAPTER_WEIGHTS)
    targets = sorted({name.rpartition(".")[2] for name in layers})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))


def write_whole_model(
    policy: Policy, gather: GatherWeights, folder: Path | None, dtype: torch.dtype, *, merges: bool
) -> None:
    """Writes the model in `dtype` and without quantization. Its adapter is merged, or else left out."""
    if merges:
        _check_can_merge(policy)

    def cast(name: str, tensor: Tensor) -> tuple[str, Tensor]:
        return name, tensor if stays_in_fp32(policy.lm, name, dtype) else tensor.to(dtype)

    weights = (cast(*named) for named in _iterate_plain_weights(policy.lm, "lm", gather, set(), merges))
    if folder:
        folder.mkdir()
        write_full_model(policy, weights, folder)
    else:
        deque(weights, maxlen=0)  # take part in the gathering


def _get_lora_layers(policy: Policy) -> dict[str, LoraLayer]:
    """A reference or a reward model may have an adapter of its own in the same layers, or in others."""
    modules = policy.lm.named_modules()
    return {name: layer for name, layer in modules if isinstance(layer, LoraLayer) and "default" in layer.r}


def _check_can_merge(policy: Policy) -> None:
    ends = (policy.lm.get_input_embeddings(), policy.lm.get_output_embeddings())
    if policy.save_info.custom_adapter:
        raise UserError("sampler=vllm cannot serve an adapter that a plug-in saves itself. Use sampler=local.")
    if is_tied(policy.lm) and any(isinstance(module, LoraLayer) for module in ends):
        raise UserError("sampler=vllm cannot serve LoRA on an embedding that is tied to the head. Use sampler=local.")


def _iterate_plain_weights(
    module: nn.Module, prefix: str, gather: GatherWeights, seen: set[Tensor], merges: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights in the order of the modules. Only one adapted or quantized layer is gathered at a time."""
    is_layer = isinstance(module, BaseTunerLayer | QuantizedLinear | QuantizedStack)
    parameters = dict(module.named_parameters(prefix, recurse=is_layer))
    if not seen.issuperset(parameters.values()):  # a tied weight is written once
        seen.update(parameters.values())
        gathered = dict(gather(parameters))
        yield from _to_plain_weights(module, prefix, gathered, merges) if is_layer else gathered.items()
    children = {} if is_layer else dict(module.named_children())
    if "modules_to_save" in children:  # the trained copy takes the place of the original
        children = {"modules_to_save.default": module.get_submodule("modules_to_save.default")}
    for name, child in children.items():
        yield from _iterate_plain_weights(child, f"{prefix}.{name}", gather, seen, merges)


@torch.no_grad()
def _to_plain_weights(
    layer: nn.Module, prefix: str, gathered: Mapping[str, Tensor], merges: bool
) -> list[tuple[str, Tensor]]:
    plain = _copy_unquantized(layer, prefix, gathered)
    if isinstance(plain, Tensor):
        return [(prefix, plain)]
    try:
        for module in plain.modules():
            if merges and isinstance(module, BaseTunerLayer):
                module.merge()
    except (NotImplementedError, ValueError) as error:
        raise UserError(f"sampler=vllm needs this adapter merged ({first_line(error)}). Use sampler=local.") from None
    return [(name, each.data) for name, each in plain.named_parameters(prefix) if not ADAPTER_PARAMETER.search(name)]


def _copy_unquantized(module: nn.Module, prefix: str, gathered: Mapping[str, Tensor]) -> nn.Module | nn.Parameter:
    """Returns a copy that holds the gathered weights in fp32, so that merging it leaves the policy as it is."""
    if isinstance(module, QuantizedStack):
        return nn.Parameter(_copy_with_weights(module, prefix, gathered).unpack().float())
    if isinstance(module, QuantizedLinear):
        quantized = _copy_with_weights(module, prefix, gathered)
        sides = (module.in_features, module.out_features)
        with torch.device("meta"):
            plain = Conv1D(*reversed(sides)) if module.is_transposed else nn.Linear(*sides)
        plain.weight = nn.Parameter(quantized.weight.float().contiguous())
        plain.bias = quantized.bias
        return plain
    clone = _copy_with_weights(module, prefix, gathered, recurse=False)
    for name, child in module.named_children():
        del clone._modules[name]
        setattr(clone, name, _copy_unquantized(child, f"{prefix}.{name}", gathered))
    return clone


def _copy_with_weights(module: M, prefix: str, gathered: Mapping[str, Tensor], *, recurse: bool = True) -> M:
    """`copy.deepcopy` would also copy an engine's hooks, and all that they refer to."""
    clone = object.__new__(type(module))
    vars(clone).update(vars(module), _modules=dict(module._modules), _parameters=dict(module._parameters))
    for name, _ in module.named_parameters(recurse=False):
        tensor = gathered[f"{prefix}.{name}"]
        value = tensor.to(torch.float32, copy=True) if tensor.is_floating_point() else tensor
        clone._parameters[name] = nn.Parameter(value, requires_grad=False)
    if isinstance(module, BaseTunerLayer):
        vars(clone).update(merged_adapters=[], _caches={})
    if recurse:
        for name, child in module.named_children():
            clone._modules[name] = _copy_with_weights(child, f"{prefix}.{name}", gathered)
    return clone
