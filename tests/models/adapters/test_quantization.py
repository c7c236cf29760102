"""4-bit layers of any width, against an unpacking of our own and under a stand-in for the AVX-512 kernel."""

import ctypes

import pytest
import torch
from bitsandbytes import functional
from bitsandbytes.backends.cpu import ops

from harness.models.adapters.quantized_layers import BLOCK, Linear4Bit
from harness.models.settings import QuantizationSettings
from tests.support import reference
from tests.support.reference import assert_equal
from tests.support.tiny.language_models import DECODER, load_plain, save_model
from tests.support.tiny.rows import stage_rows

AVX512_LANES = 16
NF4 = functional.get_4bit_type("nf4", device="cpu")


def codes_of(packed, count):
    """Each byte holds two weights, the first in its upper half."""
    return torch.stack([packed >> 4, packed & 15], dim=-1).flatten()[:count].long()


def unpacked_by_definition(weight, double=False):
    """Quantizes a weight, and gives entry `i` of the flattened result the scale of block `i // BLOCK`."""
    packed, state = functional.quantize_4bit(weight.detach(), compress_statistics=double, quant_type="nf4")
    scales = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if double else state.absmax
    places = torch.arange(weight.numel())
    return (NF4[codes_of(packed, weight.numel())] * scales[places // BLOCK]).view_as(weight)


def tensor_at(pointer, dtype, count):
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(pointer.value), dtype=dtype)


@pytest.fixture(autouse=True)
def avx512_kernel(monkeypatch):
    """Replaces bitsandbytes' C function with one that finds scales as its AVX-512 branch does: row by row."""
    native = ops.lib.cdequantize_blockwise_cpu_nf4_fp32

    def kernel(packed, absmax, out, *sizes):
        block, rows, columns = (size.value for size in sizes)
        if columns % AVX512_LANES:
            native(packed, absmax, out, *sizes)
            return
        count = rows * columns
        places = torch.arange(rows)[:, None] * (columns // block) + torch.arange(columns) // block
        scales = tensor_at(absmax, torch.float32, int(places.max()) + 1)[places.flatten()]
        codes = codes_of(tensor_at(packed, torch.uint8, count // 2), count)
        tensor_at(out, torch.float32, count).copy_(NF4[codes] * scales)

    monkeypatch.setattr(ops.lib, "cdequantize_blockwise_cpu_nf4_fp32", kernel)


@pytest.mark.parametrize(("width", "is_right"), [(32, False), (96, False), (40, True), (128, True)])
def test_the_stand_in_has_the_fault_of_the_kernel(width, is_right):
    weight = torch.randn(8, width)
    theirs = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
    assert torch.allclose(theirs, unpacked_by_definition(weight)) == is_right


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(8, 32), (7, 48), (8, 96), (5, 15), (1, 2), (2, 1), (3, 128)])
def test_a_layer_of_any_width_has_the_right_weight_product_and_gradients(rows, width, double):
    torch.manual_seed(0)
    plain = torch.nn.Linear(width, rows)
    layer = Linear4Bit(plain, torch.float32, torch.device("cpu"), QuantizationSettings(bits=4, double=double))
    expected = unpacked_by_definition(plain.weight, double)
    assert_equal(layer.weight, expected)
    x = torch.randn(6, width, requires_grad=True)
    outputs = layer(x), torch.nn.functional.linear(x, expected, plain.bias)
    assert_equal(*outputs)
    assert_equal(*(torch.autograd.grad(output.square().sum(), (x, plain.bias)) for output in outputs))
    with torch.no_grad():
        assert_equal(layer.eval()(x), outputs[1])


@pytest.mark.parametrize(("width", "inner_width"), [(32, 48), (15, 21), (2, 1)])
def test_a_narrow_reference_scores_with_its_quantized_weights(harness, tmp_path, width, inner_width):
    sizes = {"hidden_size": width, "intermediate_size": inner_width, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = save_model(tmp_path / "narrow", "llama", DECODER | sizes)
    job = (f"model.name={folder}", "stage=dpo", f"data.path={stage_rows('dpo', 2)}")
    loop = harness.loop(*job, f"stage.ref_model={folder}", "stage.ref_bits=4")
    model = load_plain(folder).requires_grad_(False)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(unpacked_by_definition(layer.weight, double=True))
    examples = loop.batches.at(1)
    expected = [reference.token_log_probs(model, sequence).sum() for row in examples for sequence in row.sequences]
    assert_equal(loop.stage.services.reference_log_probs(examples), torch.stack(expected))
