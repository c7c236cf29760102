"""Frozen linear layers in 4 or 8 bits, using the kernels of bitsandbytes.

The layers of bitsandbytes keep their state in subclasses of Parameter, which FSDP replaces, and change their layout
when they are evaluated on some CPUs. These layers hold plain bytes instead, which no engine casts and which FSDP shards
like any other weight.
"""

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from harness.models.moe.experts import ComputedStack
from harness.models.settings import QuantizationSettings

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

Linear: TypeAlias = nn.Linear | Conv1D
Kernel: TypeAlias = Callable[[Tensor, Tensor | None], Tensor]
"""Computes a layer's output from its input and its bias."""

BLOCK = 64  # weights that share a scale
SCALE_BLOCK = 256  # scales that share a second scale, in double quantization
OUTLIER_THRESHOLD = 6.0  # of LLM.int8
MAX_PIECE_WEIGHTS = 2**30  # the kernels index a tensor by 32-bit integers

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
            return _DequantizingMatmul.apply(x, bias, self._unpacked, None)
        return matmul_4bit(x, self.packed, self._state(self.out_features, self.in_features), bias=bias)


class _DequantizingMatmul(torch.autograd.Function):
    """A linear layer's matmul that dequantizes the weight again in the backward pass instead of keeping it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, unpack: Callable[[], Tensor], kernel: Kernel | None
    ) -> Tensor:
        ctx.unpack = unpack
        return kernel(x.detach(), bias) if kernel else nn.functional.linear(x, unpack(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        needs_input, needs_bias, *_ = ctx.needs_input_grad
        input_grad = gradient @ ctx.unpack().to(gradient.dtype) if needs_input else None
        bias_grad = gradient.reshape(-1, gradient.shape[-1]).sum(dim=0) if needs_bias else None
        return input_grad, bias_grad, None, None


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
        """The backward pass of bitsandbytes would keep the input as an attribute, which no checkpointing frees."""
        return _DequantizingMatmul.apply(x, bias, self._unpacked, self._run_kernel)

    def _run_kernel(self, x: Tensor, bias: Tensor | None) -> Tensor:
        from bitsandbytes import MatmulLtState, matmul

        state = MatmulLtState(CB=self.packed, SCB=self._floats("absmax"))
        state.has_fp16_weights = False
        return matmul(x, self.packed, state=state, threshold=OUTLIER_THRESHOLD, bias=bias)


class QuantizedStack(ComputedStack):
    """The stacked weights of a layer's experts. They are dequantized for each matmul, in 8 bits too."""

    def __init__(self, stack: Tensor, dtype: torch.dtype, device: torch.device, settings: QuantizationSettings) -> None:
        super().__init__()
        self.shape = stack.shape
        self.dtype = dtype
        self.pieces = nn.ModuleList()
        for experts in stack.detach().split(max(1, MAX_PIECE_WEIGHTS // stack[0].numel())):
            matrix = nn.Linear(1, 1, bias=False, device="meta")
            matrix.weight = nn.Parameter(experts.flatten(0, 1), requires_grad=False)
            self.pieces.append(quantize_layer(matrix, dtype, device, settings))

    def unpack(self) -> Tensor:
        matrices = [cast(QuantizedLinear, piece).weight for piece in self.pieces]
        return (torch.cat(matrices) if len(matrices) > 1 else matrices[0]).view(self.shape)


def quantize_layer(
    layer: Linear, dtype: torch.dtype, device: torch.device, settings: QuantizationSettings
) -> QuantizedLinear:
    return (Linear4Bit if settings.bits == 4 else Linear8Bit)(layer, dtype, device, settings)


def count_quantized_bytes(weight: Tensor, settings: QuantizationSettings) -> tuple[int, int]:
    """Returns the bytes of the quantized weight, and the bytes of its scales."""
    if settings.bits == 8:
        return weight.numel(), 4 * weight.shape[:-1].numel()
    blocks = math.ceil(weight.numel() / BLOCK)
    scales = blocks + 4 * (math.ceil(blocks / SCALE_BLOCK) + 257) if settings.double else 4 * blocks
    return math.ceil(weight.numel() / 2), scales + 4 * 16
