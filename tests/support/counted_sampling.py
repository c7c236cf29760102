"""Counts the sampler's work on the simulated accelerator, which needs a process of its own."""

from unittest.mock import patch

import numpy as np


def count_sampling(folder, layers, method):
    """Returns the kernels and the host's waits for each token, in a narrow Llama. Neither depends on its width."""
    from tests.support.mocks import sim_device

    device = sim_device.install()

    from harness.core.sampler import SamplingSpec, generate
    from harness.distributed.context import DistContext
    from harness.models.fused.gpu_kernels import GpuKernel
    from harness.models.packing import kv_cache
    from harness.tracking.console import setup_logging
    from harness.training.setup.build import build_trainer
    from harness.training.setup.prepare_model import prepare_model
    from harness.training.setup.run_spec import load_run_spec
    from harness.training.signals import SignalHandler
    from tests.support.counting import run_as_one_kernel
    from tests.support.runs import compose_settings, tiny
    from tests.support.tiny.language_models import DECODER, save_model

    setup_logging(muted=True)
    model = save_model(folder / "narrow", "llama", DECODER | {"num_hidden_layers": layers})
    job = ("stage=grpo", f"method={method}", "engine.device=sim", "train.precision=bf16", f"data.cache_dir={folder}")
    spec = load_run_spec(compose_settings(*tiny(model, *job, f"run.dir={folder / 'unused'}")))
    ranks = DistContext(device)
    sampler = build_trainer(prepare_model(spec, ranks), SignalHandler(ranks)).runtime.services.sampler
    counts = []
    with (
        patch.object(GpuKernel, "__call__", run_as_one_kernel),
        patch.object(kv_cache, "_multiply_in_fp32", lambda *pair: run_as_one_kernel(_Product, *pair)),
    ):
        for tokens in (2, 18):
            with sim_device.Count() as count:
                generate(sampler, SamplingSpec(tokens, 2), [np.arange(3, 9)], [], np.random.default_rng(0))
            counts.append(np.array([count.launches.total(), count.syncs.total()]))
    return ((counts[1] - counts[0]) / 16).tolist()


class _Product:
    """On a GPU, one matmul takes half precision and gives fp32."""

    @staticmethod
    def plain(first, second):
        return first.float() @ second.float()
