"""The functions that a GPU compiles. Here, the CPU takes its place."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from harness.models.fused import gpu_kernels, mlp, norms, rotary
from harness.models.fused.gpu_kernels import GpuKernel
from tests.support.reference import assert_equal
from tests.support.runs import compute_loss_and_gradients
from tests.support.tiny.rows import stage_rows


@pytest.fixture
def like_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(gpu_kernels, "COMPILED_DEVICES", ("cpu",))


def double(x):
    return 2 * x


def fail(x):
    raise OSError("no C compiler")


@pytest.mark.parametrize(("compiled", "failure"), [(double, None), (torch.square, "results are"), (fail, "no C comp")])
def test_a_compiled_function_runs_only_if_it_works_and_is_right(like_a_gpu, monkeypatch, compiled, failure):
    like_a_gpu()
    lengths = []
    monkeypatch.setattr(torch, "compile", lambda _: lambda x: lengths.append(len(x)) or compiled(x))
    kernel = GpuKernel(double)
    x = torch.randn(5, 8)[:, :3]
    state = torch.get_rng_state()
    assert torch.equal(kernel(x), 2 * x) and torch.equal(kernel(x[:4]), 2 * x[:4])
    assert torch.equal(torch.get_rng_state(), state)
    assert lengths == ([37] if failure else [37, 5, 4])
    assert failure in kernel.failure if failure else kernel.failure is None


def test_nothing_is_compiled_for_a_deterministic_run(like_a_gpu, monkeypatch):
    like_a_gpu()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch, "compile", None)
    kernel = GpuKernel(double)
    assert kernel(torch.ones(2, 2)).sum() == 8 and kernel.failure is None


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_functions_give_the_same_gradient_and_compile_once(harness, models, like_a_gpu, backend):
    job = (f"model.name={models('qwen3')}", "method=full", f"data.path={stage_rows('sft', 32)}")
    loop = harness.loop(*job, "train.gradient_checkpointing=true", "train.micro_batch_tokens=200")
    expected = [compute_loss_and_gradients(loop, step) for step in (1, 2, 3)]
    like_a_gpu()
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    counts = []
    with torch.compiler.set_stance(force_backend=counter):
        for step in (1, 2, 3):
            assert_equal(compute_loss_and_gradients(loop, step), expected[step - 1])
            counts.append(counter.frame_count)
    assert 0 < counts[0] == counts[-1]
    kernels = [each for module in (mlp, norms, rotary) for each in vars(module).values() if isinstance(each, GpuKernel)]
    assert [kernel.failure for kernel in kernels] == [None] * 6
