"""Samplers that need no model, and a reward that tells their completions apart."""

from pathlib import Path

import numpy as np

from harness.core.sampler import Sample
from harness.execution.generation.completions import uniform_noise

REWARDS = """
def wave(completion_ids, **others):
    return [sum(ids) % 7 / 2 - 1 for ids in completion_ids]
"""


def wave(completion):
    return sum(completion.tolist()) % 7 / 2 - 1


def wave_reward():
    Path("rewards.py").write_text(REWARDS)
    return f"stage.rewards={Path('rewards.py').absolute()}:wave"


def make_sample(ids, request):
    reason = "stop" if ids[-1] in request.params.stop_token_ids else "length"
    return Sample(np.array(ids, dtype=np.int32), np.zeros(len(ids), dtype=np.float32), reason)


class FakeSampler:
    """Its completions have uneven lengths, and follow from the seeds alone. It keeps those of its last call."""

    def sync_weights(self):
        pass

    def sample(self, requests):
        self.prompts = [request.prompt_ids for request in requests]
        self.last = []
        for request in requests:
            noise = uniform_noise(request.seed, (request.n, request.max_new_tokens))
            self.last.append([(3 + 390 * row[: 1 + int(row[-1] * len(row))]).astype(np.int32) for row in noise])
        pairs = zip(requests, self.last, strict=True)
        return [[make_sample(ids, request) for ids in group] for request, group in pairs]


class ScriptedSampler:
    """It answers all the requests of its n-th call with the n-th list of ids, and then repeats the last list."""

    def __init__(self, *turns):
        self._turns = turns
        self.calls = []

    def sync_weights(self):
        pass

    def sample(self, requests):
        ids = self._turns[min(len(self.calls), len(self._turns) - 1)]
        self.calls.append(requests)
        return [[make_sample(ids[: request.max_new_tokens], request)] * request.n for request in requests]


class RecordingSampler:
    """It passes requests on to a real sampler, and keeps each prompt with its completion."""

    def __init__(self, sampler):
        self._sampler = sampler
        self.turns = []

    def sync_weights(self):
        self._sampler.sync_weights()

    def sample(self, requests):
        groups = self._sampler.sample(requests)
        for request, group in zip(requests, groups, strict=True):
            self.turns += [(request.prompt_ids, sample) for sample in group]
        return groups
