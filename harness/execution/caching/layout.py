"""The micro-batches in which frozen models run, and the keys under which their results are cached.

Rounding depends on the whole micro-batch. So these follow from the data's own order, and not from a run's seed, ranks
or progress. A result is then the same whichever run computes it first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from harness.core.types import Example
from harness.data.sampling.batching import batched
from harness.distributed.devices import get_device_name
from harness.execution.executor import Executor
from harness.storage.cache import hash_json, hash_to_int

EXAMPLES_GROUPED_AT_ONCE = 64
CPU_TOKENS = 1024
ACCELERATOR_TOKENS = 4096


@dataclass(frozen=True)
class FixedLayout:
    """The examples that a run needs the results of."""

    splits: Sequence[Callable[[], Iterable[Example]]]
    """Each yields all the examples of one split of a source, in their order. These run in full micro-batches."""
    scattered: Callable[[], Iterable[Example]] = tuple
    """The training examples of a run that uses few of them. Each runs alone, since its neighbours are not needed."""

    def iterate(self, executor: Executor) -> Iterator[Sequence[Example]]:
        """Yields the micro-batches. Of an example that occurs in several, the first counts."""
        collator = executor.collator
        budget = CPU_TOKENS if executor.ranks.device.type == "cpu" else ACCELERATOR_TOKENS
        for split in self.splits:
            for examples in batched(split(), EXAMPLES_GROUPED_AT_ONCE):
                yield from collator.group(sorted(examples, key=collator.size, reverse=True), budget)
        yield from ([example] for example in self.scattered())


def hash_examples(examples: Iterable[Example]) -> int:
    """Returns a 64-bit hash of the tokens and their masks."""
    sequences = (sequence for example in examples for sequence in example.sequences)
    return hash_to_int(b"|".join(ids.tobytes() + supervised.tobytes() for ids, supervised in sequences))


def fingerprint_model(executor: Executor, probe: torch.Tensor, cache: Path) -> str:
    """Returns a hash of the weights and all that changes rounding. The probe's outputs cover whatever a method did."""
    engine = executor.engine
    device = executor.ranks.device
    machine = (get_device_name(device), torch.get_num_threads() if device.type == "cpu" else None)
    libraries = (torch.__version__, transformers.__version__)
    weights = engine.policy.source.fingerprint(cache)
    pixels = engine.policy.tiler and engine.policy.tiler.pixel_fingerprint()
    own = hash_json(weights, probe.tolist(), pixels, engine.precision.name, repr(executor.collator), machine, libraries)
    return executor.ranks.gather(own)[0]
