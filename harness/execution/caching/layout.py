"""The micro-batches in which frozen models run, and the keys under which their results are cached.

Rounding depends on the whole micro-batch. So these follow from the data's own order, and not from a run's seed, ranks
or progress. A result is then the same whichever run computes it first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from harness import __version__
from harness.core.types import Example
from harness.data.sampling.batching import batched
from harness.distributed.devices import get_device_name
from harness.engines.base import Engine
from harness.execution.executor import Executor
from harness.models.packing.collate import Collator
from harness.models.policy import Policy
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

    def select(self, convert: Callable[[Example], Example | None]) -> "FixedLayout":
        """Returns the layout of the converted examples, without those for which the function returns None."""

        def converting(examples: Callable[[], Iterable[Example]]) -> Callable[[], Iterable[Example]]:
            return lambda: filter(None, map(convert, examples()))

        return FixedLayout(list(map(converting, self.splits)), converting(self.scattered))

    def iterate(self, collator: Collator, device: torch.device) -> Iterator[Sequence[Example]]:
        """Yields the micro-batches. Of an example that occurs in several, the first counts."""
        budget = CPU_TOKENS if device.type == "cpu" else ACCELERATOR_TOKENS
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
    return fingerprint_source(engine.policy, engine, cache, probe.tolist(), repr(executor.collator))


def fingerprint_source(model: Policy, like: Engine, cache: Path, *others: object) -> str:
    """Returns a hash of a model's files, and of how this engine would run it. The model needs no weights."""
    device = like.ranks.device
    machine = (get_device_name(device), torch.get_num_threads() if device.type == "cpu" else None)
    libraries = (torch.__version__, transformers.__version__, __version__)
    pixels = model.tiler and model.tiler.pixel_fingerprint()
    own = hash_json(model.source.fingerprint(cache), pixels, like.precision.name, machine, libraries, others)
    return like.ranks.gather(own)[0]
