"""Counts the memory and the kernels of a pass, whose tensors may be fake ones at a large model's widths."""

import math
import re
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from harness.core.types import Example, Tokens, Wants
from harness.distributed.context import DistContext
from harness.distributed.devices import DeviceSpec
from harness.distributed.mesh import Mesh, RankGroup
from harness.engines.ddp import DdpEngine
from harness.engines.precision import PRECISIONS
from harness.engines.settings import DdpSettings
from harness.models.adapters.quantization import quantize
from harness.models.adapters.quantized_layers import quantize_layer
from harness.models.fused.gpu_kernels import GpuKernel
from harness.models.fused.layers import fuse_decoder_layers, fuse_layers, join_frozen_weights
from harness.models.gradient_checkpointing import enable_gradient_checkpointing
from harness.models.heads import lm_head
from harness.models.packing import attention, segment_attention
from harness.models.packing.capabilities import choose_packed_layout
from harness.models.packing.sequence_layers import prepare_sequence_layers
from harness.storage.mmap_offload import keep_in_memory
from harness.training.memory.activations import MicroBatchShape
from harness.training.memory.plan import MemoryPlanner

GIB = 2**30


class MemoryCounter(TorchDispatchMode):
    """Follows the bytes of the tensors that are made inside it, for as long as they live."""

    def __init__(self, existing=()):
        super().__init__()
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self.live = self.peak = self.largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                self.largest = max(self.largest, storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


class KernelCounter(TorchDispatchMode):
    """Counts the operators that would each be a kernel, and the bytes that those without a matmul read and write."""

    def __init__(self):
        super().__init__()
        self.kernels = Counter()
        self.elementwise_bytes = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        written = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if written and not (operator.is_view or re.search("empty|_unsafe_view|lift_fresh", name)):
            self.kernels[name] += 1
            if not re.search("mm_?$|attention", name):
                self.elementwise_bytes[name] += sum(map(_count_stored_bytes, [*_list_read(name, args), *written]))
        return result


def _list_read(name, args):
    """A lookup reads only about as much as it writes, and a fill or a copy does not read its target."""
    tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
    if name == "compiled":
        return tensors[:-1]
    return tensors[1:] if re.fullmatch("embedding|nll_loss_forward|copy_|zero_|fill_|new_zeros", name) else tensors


def _count_stored_bytes(tensor):
    return tensor.element_size() * math.prod(
        size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step
    )


def make_rows(count, tokens):
    """Returns rows that each give this many input tokens, all of them supervised. They share no prefix."""
    supervised = np.arange(tokens + 1) > 0
    return [Example((Tokens(np.full(tokens + 1, 1 + row, dtype=np.int32), supervised),)) for row in range(count)]


def make_group(prompt, count, tokens):
    """Returns one prompt with this many completions of `tokens` tokens."""
    is_completion = np.arange(prompt + tokens) >= prompt
    return [Example(tuple(Tokens(is_completion * (1 + each), is_completion) for each in range(count)))]


@dataclass(frozen=True)
class Comparison:
    """The bytes of one micro-batch on one GPU, besides the weights, and those of the weights."""

    planned: int
    counted: int
    planned_weights: int
    counted_weights: int


def compare_with_the_plan(spec, examples, kernel_counter=None):
    """Runs the examples as one micro-batch on fake tensors, with a GPU's kernels and chunk sizes, in bf16."""
    settings = spec.settings.changed("train", precision="bf16")
    cp_size = settings.engine.cp_size
    settings = settings.with_section("engine", DdpSettings(name="ddp", context_parallel=cp_size))
    planner = MemoryPlanner(spec)
    policy, method = planner._get_adapted(settings)
    collator = policy.get_collator(choose_packed_layout(policy, allows_dropout=False))
    shape = MicroBatchShape(
        tokens=collator.cost(examples),
        targets=sum(example.target_count for example in examples),
        is_packed=True,
        is_divisible=False,
        longest=max(len(ids) for example in examples for ids, _ in example.sequences),
    )
    estimator = planner._build_estimator(settings, policy, method, DeviceSpec(cp_size, 80 * GIB, are_gpus=True))
    planned = estimator.estimate_memory(shape, micro_batches=2)
    fuse_layers(policy.lm, has_unsharded_layers=True)
    fuse_decoder_layers(policy.lm, is_enabled=True)
    prepare_sequence_layers(policy.lm, uses_kernels=False)
    if settings.model.quantization.bits:  # bitsandbytes computes its tables at first use, which needs real values
        quantize_layer(torch.nn.Linear(64, 64), torch.bfloat16, torch.device("cpu"), settings.model.quantization)
    with _like_a_gpu():
        engine = _place_fake(policy, settings)
        for _, parameter in policy.trainable_parameters():  # as after a step's first micro-batch
            parameter.grad = torch.zeros_like(parameter)
        weights = [*policy.parameters(), *policy.buffers()]
        batch = collator.collate(examples, torch.device("cpu"))
        with MemoryCounter(weights) as counter, kernel_counter or nullcontext():
            engine.backward(engine.forward(batch, Wants())["log_probs"].sum())
    return Comparison(planned.activations, counter.peak, planned.weights, sum(tensor.nbytes for tensor in weights))


def _place_fake(policy, settings):
    cpu = torch.device("cpu")
    fakes = {}
    for module in policy.modules():
        for name, tensor in module._parameters.items():
            if tensor is not None:
                fake = torch.nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype), tensor.requires_grad)
                module._parameters[name] = fakes.setdefault(tensor, fake)
    quantize(policy, settings.model.quantization, torch.bfloat16, cpu, keep_in_memory)
    if settings.train.gradient_checkpointing:
        enable_gradient_checkpointing(policy.lm, offloads=bool(settings.train.offload_activations))
    ranks = DistContext(cpu, mesh=Mesh(cp=RankGroup(0, settings.engine.cp_size)))
    engine = DdpEngine(settings.engine, ranks, PRECISIONS["bf16"])
    engine.prepare(policy.train(), None, None)
    join_frozen_weights(policy.lm, ())
    return engine


def _save_off_the_device(**_):
    """Stands in for `save_on_cpu`. Only a tensor's shape stays, as nothing of it would stay on a GPU."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.shape, tensor.dtype), lambda kept: torch.empty(kept[0], dtype=kept[1])
    )


@torch.library.custom_op("counting::compiled", mutates_args=())
def _compiled_kernel(inputs: list[torch.Tensor], result: torch.Tensor) -> torch.Tensor:
    return result.clone()


_compiled_kernel.register_fake(lambda inputs, result: torch.empty_like(result))


def run_as_one_kernel(kernel, *arguments):
    """Stands in for a compiled function. A counter sees one operator, which reads the inputs and writes the result."""
    with _disable_current_modes():
        result = kernel.plain(*arguments).detach()
        inputs = [each.detach() for each in arguments if isinstance(each, torch.Tensor)]
    return _compiled_kernel(inputs, result)


@contextmanager
def _like_a_gpu():
    replacements = [
        patch.object(attention, "is_flash_available", lambda device, dtype, width: width <= 256),
        patch.object(lm_head, "get_chunk_logit_count", lambda **_: lm_head.ACCELERATOR_CHUNK_LOGITS),
        patch.object(lm_head, "CPU_BLOCK_LOGITS", lm_head.ACCELERATOR_CHUNK_LOGITS),
        patch.object(segment_attention, "CPU_BLOCK_SCORES", segment_attention.ACCELERATOR_BLOCK_SCORES),
        patch("transformers.modeling_utils.save_on_cpu", _save_off_the_device),
        patch("torch.distributed.all_to_all_single", lambda *_, **__: None),
        patch("torch.distributed.all_reduce", lambda *_, **__: None),
        patch.object(GpuKernel, "__call__", run_as_one_kernel),
        FakeTensorMode(allow_non_fake_inputs=True),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacement)
        yield
