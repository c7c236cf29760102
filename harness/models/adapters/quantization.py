"""Frozen linear layers in 4 or 8 bits, using the kernels of bitsandbytes.

The layers of bitsandbytes keep their state in subclasses of Parameter, which FSDP replaces, and change their layout
when they are evaluated on some CPUs. These layers hold plain bytes instead, which no engine casts and which FSDP shards
like any other weight.
"""

import logging
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from harness.models.introspection import LINEAR_TYPES, get_linear_layers, has_fused_experts
from harness.models.io.fp32_weights import stays_in_fp32
from harness.models.policy import Policy
from harness.models.settings import QuantizationSettings
from harness.storage.mmap_offload import Offloader

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

log = logging.getLogger(__name__)

Linear: TypeAlias = nn.Linear | Conv1D

BLOCK = 64  # weights that share a scale
SCALE_BLOCK = 256  # scales that share a second scale, in double quantization
OUTLIER_THRESHOLD = 6.0  # of LLM.int8
PEFT_PARTS = {"lora_A", "lora_B", "modules_to_save", "original_module"}

# On a GPU, bitsandbytes would warn at every matmul that bf16 inputs are cast.
logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)


class QuantizedLinear(nn.Module):
    """The base class of the quantized replacements for a Linear or a Conv1D."""

    packed: nn.Parameter

    def __init__(self, layer: Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.is_transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = self.oriented(layer.weight).shape
        self.bias = layer.bias
        self.compute_dtype = dtype

    def oriented(self, weight: Tensor) -> Tensor:
        """Converts between the replaced layer's layout and that of a Linear, which are transposed for a Conv1D."""
        return weight.T if self.is_transposed else weight

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, for DoRA and for merging."""
        return self.oriented(self._unpacked())

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.compute_dtype)
        return self._matmul(x.to(self.compute_dtype), bias).to(x.dtype)

    def _store(self, packed: Tensor, **scales: Tensor) -> None:
        self.packed = nn.Parameter(packed, requires_grad=False)
        for name, scale in scales.items():
            self.register_buffer(name, scale.flatten().view(torch.uint8).cpu(), persistent=False)

    def _floats(self, name: str) -> Tensor:
        return self.get_buffer(name).view(torch.float32)

    def _unpacked(self) -> Tensor:
        raise NotImplementedError

    def _matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError


class Linear4Bit(QuantizedLinear):
    """A linear layer in NF4 or FP4."""

    def __init__(self, layer: Linear, dtype: torch.dtype, device: torch.device, settings: QuantizationSettings) -> None:
        from bitsandbytes import functional

        super().__init__(layer, dtype)
        self.settings = settings
        weight = self.oriented(layer.weight.detach()).to(device, dtype).contiguous()
        packed, state = functional.quantize_4bit(weight, compress_statistics=settings.double, quant_type=settings.type)
        inner = state.state2
        nested = {"offset": state.offset, "inner_absmax": inner.absmax, "inner_code": inner.code} if inner else {}
        self._store(packed, absmax=state.absmax, code=state.code, **nested)

    def _state(self, rows: int, columns: int) -> "QuantState":
        """Returns the scales as bitsandbytes takes them, for a matrix of the given shape."""
        from bitsandbytes.functional import QuantState

        shape = torch.Size([rows, columns])
        common = (shape, self._floats("code"), BLOCK, self.settings.type, self.compute_dtype)
        if not self.settings.double:
            return QuantState(self._floats("absmax"), *common)
        inner = QuantState(
            self._floats("inner_absmax"), None, self._floats("inner_code"), SCALE_BLOCK, None, torch.float32
        )
        return QuantState(self.get_buffer("absmax"), *common, self._floats("offset")[0], inner)

    def _unpacked(self) -> Tensor:
        """Unpacks the weight as a matrix with one block in each row, and then gives it its own shape.

        Blocks run over the flattened weight, but bitsandbytes' AVX-512 kernel starts a new one with every row. It is
        right only where a row is a whole number of blocks.
        """
        from bitsandbytes.functional import dequantize_4bit

        count = self.out_features * self.in_features
        blocks = math.ceil(count / BLOCK)
        missing_bytes = blocks * BLOCK // 2 - len(self.packed)
        packed = nn.functional.pad(self.packed, (0, 0, 0, missing_bytes)) if missing_bytes else self.packed
        values = dequantize_4bit(packed, self._state(blocks, BLOCK))
        return values.flatten()[:count].view(self.out_features, self.in_features)

    def _matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        from bitsandbytes import matmul_4bit

        if x.device.type == "cpu" and self.in_features % BLOCK:
            return _DequantizingMatmul.apply(x, bias, self._unpacked)
        return matmul_4bit(x, self.packed, self._state(self.out_features, self.in_features), bias=bias)


class _DequantizingMatmul(torch.autograd.Function):
    """A linear layer's matmul that dequantizes the weight again in the backward pass instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, unpack: Callable[[], Tensor]) -> Tensor:
        ctx.unpack = unpack
        return nn.functional.linear(x, unpack(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        needs_input, needs_bias, _ = ctx.needs_input_grad
        input_grad = gradient @ ctx.unpack().to(gradient.dtype) if needs_input else None
        bias_grad = gradient.reshape(-1, gradient.shape[-1]).sum(dim=0) if needs_bias else None
        return input_grad, bias_grad, None


class Linear8Bit(QuantizedLinear):
    """A linear layer in LLM.int8."""

    def __init__(self, layer: Linear, dtype: torch.dtype, device: torch.device, settings: QuantizationSettings) -> None:
        from bitsandbytes.functional import int8_vectorwise_quant

        super().__init__(layer, dtype)
        weight = self.oriented(layer.weight.detach()).to(device, dtype).half().contiguous()
        packed, absmax, _ = int8_vectorwise_quant(weight)
        self._store(packed, absmax=absmax)

    def _unpacked(self) -> Tensor:
        from bitsandbytes.functional import int8_vectorwise_dequant

        return int8_vectorwise_dequant(self.packed, self._floats("absmax")).to(self.compute_dtype)

    def _matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        from bitsandbytes import MatmulLtState, matmul

        state = MatmulLtState(CB=self.packed, SCB=self._floats("absmax"))
        state.has_fp16_weights = False
        return matmul(x, self.packed, state=state, threshold=OUTLIER_THRESHOLD, bias=bias)


def find_quantizable_layers(policy: Policy, settings: QuantizationSettings) -> Iterator[tuple[str, Linear]]:
    """Yields the frozen linear layers of the chosen parts, except those that either half precision leaves in fp32."""
    custom_adapter = policy.save_info.custom_adapter
    saved = custom_adapter.tensor_names if custom_adapter else frozenset()
    decoder_layers = get_linear_layers(policy.lm)
    for name, layer in policy.lm.named_modules():
        part = policy.get_component(f"lm.{name}")
        is_chosen = part in settings.parts and (
            name in decoder_layers if part == "language_model" else isinstance(layer, LINEAR_TYPES)
        )
        # Some of PEFT's layers are an `nn.Linear` themselves, around the one to quantize.
        if not is_chosen or isinstance(layer, BaseTunerLayer):
            continue
        if layer.weight.requires_grad or PEFT_PARTS.intersection(name.split(".")):
            continue
        if f"lm.{name}.weight" not in saved and not stays_in_fp32(policy.lm, f"{name}.weight", torch.float16):
            yield name, layer


def quantize(
    policy: Policy, settings: QuantizationSettings, dtype: torch.dtype, device: torch.device, offload: Offloader
) -> None:
    """Quantizes each layer on the device, and then moves it back to CPU memory until the engine places it."""
    if not settings.bits:
        return
    if has_fused_experts(policy.lm):
        log.info("This model's experts are not quantized: they are fused tensors, not linear layers.")
    policy.save_info.quantized_as = {"quantization": settings.model_dump(), "dtype": str(dtype).removeprefix("torch.")}
    for name, layer in list(find_quantizable_layers(policy, settings)):
        if policy.save_info.needs_own_base:
            policy.save_info.unquantized[name] = layer.weight.data
        quantized = (Linear4Bit if settings.bits == 4 else Linear8Bit)(layer, dtype, device, settings)
        quantized.packed.data = offload(quantized.packed.data.cpu())
        policy.lm.set_submodule(name, quantized)


def dequantize(policy: Policy, offload: Offloader) -> None:
    """Replaces the quantized layers with ordinary ones that hold the dequantized weights."""
    policy.save_info.unquantized.clear()
    for name, layer in list(policy.lm.named_modules()):
        if isinstance(layer, QuantizedLinear):
            with torch.device("meta"):
                sides = (layer.in_features, layer.out_features)
                plain = Conv1D(*reversed(sides)) if layer.is_transposed else nn.Linear(*sides)
            plain.weight = nn.Parameter(offload(layer.weight.contiguous()), requires_grad=False)
            plain.bias = layer.bias
            policy.lm.set_submodule(name, plain)


def count_weights(policy: Policy) -> int:
    """Returns the number of weights, counting two for each byte of a 4-bit layer."""
    packed = {layer.packed: layer for layer in policy.modules() if isinstance(layer, QuantizedLinear)}
    return sum(
        packed[parameter].in_features * packed[parameter].out_features if parameter in packed else parameter.numel()
        for parameter in policy.parameters()
    )


def count_quantized_bytes(weight: Tensor, settings: QuantizationSettings) -> tuple[int, int]:
    """Returns the bytes of the quantized weight, and the bytes of its scales."""
    if settings.bits == 8:
        return weight.numel(), 4 * len(weight)
    blocks = math.ceil(weight.numel() / BLOCK)
    scales = blocks + 4 * (math.ceil(blocks / SCALE_BLOCK) + 257) if settings.double else 4 * blocks
    return math.ceil(weight.numel() / 2), scales + 4 * 16
