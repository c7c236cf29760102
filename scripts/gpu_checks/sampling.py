"""Measures how fast the local sampler decodes from its CUDA graph, on a random model of Llama 3.2 1B's shape."""

import time
from functools import partial
from unittest.mock import patch

from gpu_checks.jobs import train_case
from gpu_checks.large_model import save_large_model
from harness.execution.generation.local_sampler import LocalSampler


def list_checks(device, small):
    yield "grpo with lora", partial(_measure, device, small)


def _measure(device, small):
    rollouts = []
    sample = LocalSampler.sample

    def timed_sample(sampler, requests):
        started = time.perf_counter()
        groups = sample(sampler, requests)
        rollouts.append(([len(each.ids) for group in groups for each in group], time.perf_counter() - started))
        assert device != "cuda" or sampler._recorder.is_enabled, "it fell back from its CUDA graph"
        return groups

    overrides = [f"engine.device={device}", f"model.name={save_large_model(device, small)}", "train.max_steps=2"]
    overrides += [f"stage.max_new_tokens={4 if small else 128}", "stage.group_size=8", "train.micro_batch_tokens=8192"]
    with patch.object(LocalSampler, "sample", timed_sample):
        train_case("llama grpo method=lora", *overrides)
    lengths, seconds = rollouts[-1]  # the first includes the warm-up
    assert max(lengths) > 1, "no completion has more than one token"
    return {
        "completions": len(lengths),
        "tokens a second": sum(lengths) / seconds,
        "ms a position": 1000 * seconds / max(lengths),
    }
