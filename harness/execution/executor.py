"""The only caller of the model. It divides examples into micro-batches, and runs every pass over them."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from harness.core.errors import UserError, not_one_of
from harness.core.types import AuxStates, Example, Outputs, Stateful, Terms, Update, Wants, count_entries
from harness.engines.base import Engine
from harness.execution.metric_accumulator import MetricAccumulator
from harness.execution.micro_batches import DUMMY_BATCH, MicroBatch, shard_micro_batches
from harness.models.gradient_checkpointing import enable_gradient_checkpointing
from harness.models.packing.collate import Batch, Collator, get_image_ids

log = logging.getLogger(__name__)

T = TypeVar("T")
CPU_TOKEN_BUDGET = 512
ACCELERATOR_TOKEN_BUDGET = 4096
SHARED_PREFIX_FACTOR = 4


def get_token_budget(micro_batch_tokens: int | None, shared_prefix: int, *, on_cpu: bool) -> int:
    """Returns the most tokens in a micro-batch: the configured number, or the default for the device.

    A CPU's default is small for speed, and not for memory, so it grows to hold several examples with a long prefix.
    """
    default = max(CPU_TOKEN_BUDGET, min(SHARED_PREFIX_FACTOR * shared_prefix, ACCELERATOR_TOKEN_BUDGET))
    return micro_batch_tokens or (default if on_cpu else ACCELERATOR_TOKEN_BUDGET)


class AuxModel(Protocol):
    """A frozen model that runs beside the policy."""

    @property
    def collator(self) -> Collator: ...

    def outputs(self, examples: Sequence[Example], wants: Wants) -> Outputs:
        """Returns its outputs on every rank, in the examples' order."""

    def compute_states(self, micro_batch: Sequence[Example]) -> AuxStates:
        """Runs it on this rank's micro-batch, and returns what the token functions need to compute its logits."""


class LayerCache(Protocol):
    """The stored output of the policy's frozen lower layers."""

    @property
    def count(self) -> int:
        """The number of those layers."""

    def complete(self, batch: Batch, examples: Sequence[Example]) -> Batch:
        """Returns this rank's micro-batch with that output, where it is stored."""


class Retries(NamedTuple):
    """What a single process may do after it has run out of memory."""

    are_allowed: bool = True
    """False if something keeps state from every forward pass, so that none can run again."""
    may_recompute: bool = False
    """Whether it may turn on gradient checkpointing, once each micro-batch is a single example."""


class Executor(Stateful):
    """Runs every forward and backward pass of one model, on micro-batches that are sharded over the ranks.

    Its methods are collective: every rank calls them with the same examples.
    """

    def __init__(
        self,
        engine: Engine,
        collator: Collator,
        token_budget: int,
        aux_models: Mapping[str, AuxModel] | None = None,
        retries: Retries | None = None,
        layer_cache: LayerCache | None = None,
    ) -> None:
        self.layer_cache = layer_cache
        self.retries = retries or Retries()
        self.engine = engine
        self.collator = collator
        self.token_budget = token_budget
        self.aux_models = aux_models or {}
        self.ranks = engine.ranks
        self.weights_version = 0
        """It is raised whenever the weights may have changed, so that a copy of them can tell that it is stale."""

    def get_aux_model(self, name: str) -> AuxModel:
        if name not in self.aux_models:
            raise UserError(not_one_of("The stage's auxiliary models in memory", name, self.aux_models))
        return self.aux_models[name]

    def train(self, update: Update, accumulator: MetricAccumulator) -> None:
        """Accumulates the gradient of the update's loss, and adds its terms to the accumulator."""
        self.engine.policy.train()
        self.weights_version += 1
        accumulator.merge(self._with_retries(update.examples, update.wants, partial(self._train, update)))

    def _train(self, update: Update, per_rank: list[list[MicroBatch]]) -> MetricAccumulator:
        accumulator = MetricAccumulator()
        if update.coupled and sum(map(len, per_rank)) > 1:
            self._train_in_two_passes(update, per_rank, accumulator)
            return accumulator
        micro_batches = per_rank[self.ranks.dp.rank]

        def compute_loss(index: int, outputs: Outputs) -> Tensor:
            terms = _compute_terms(update, micro_batches[index], outputs)
            accumulator.add(terms)
            return terms["loss"].sum() / update.count

        self._backward(per_rank, update.wants, compute_loss, accumulator)
        return accumulator

    def _with_retries(self, examples: Sequence[Example], wants: Wants, run: Callable[[list[list[MicroBatch]]], T]) -> T:
        """Divides the examples and runs them. If the device runs out of memory, it tries again with less."""
        while True:
            per_rank = self._shard(examples, wants)
            try:
                return run(per_rank)
            except torch.OutOfMemoryError:
                if not (self.retries.are_allowed and self.engine.can_repeat_passes and self._save_memory(per_rank[0])):
                    raise
            # Only here has the traceback let go of the failed pass's tensors.
            if torch.is_grad_enabled():  # each update starts without gradients
                self.engine.policy.zero_grad()
            gc.collect()

    def _save_memory(self, micro_batches: Sequence[MicroBatch]) -> bool:
        """Makes all later passes need less memory than these micro-batches did. Returns False if nothing can."""
        if sizes := [self.collator.cost(micro_batch) for micro_batch in micro_batches if len(micro_batch) > 1]:
            self.token_budget = max(sizes) // 2
            log.warning("The device ran out of memory. Micro-batches now have up to %d tokens.", self.token_budget)
            return True
        if not (self.retries.may_recompute and torch.is_grad_enabled()):
            return False
        log.warning("The device ran out of memory on a single example. Gradient checkpointing is now on.")
        enable_gradient_checkpointing(self.engine.policy.lm)
        self.retries = self.retries._replace(may_recompute=False)
        return True

    @torch.no_grad()
    def evaluate(self, update: Update, accumulator: MetricAccumulator) -> None:
        """Adds the update's terms to the accumulator, without gradients."""
        if update.examples:
            self.engine.policy.eval()
            per_rank, gathered = self._run_without_gradients(update.examples, update.wants)
            self._compute_whole_loss(update, per_rank, gathered, accumulator)
            if self.ranks.dp.rank == 0 and all(example.id for example in update.examples):
                _record_examples(update, *_join_micro_batches(per_rank, gathered), accumulator)

    @torch.no_grad()
    def outputs(self, examples: Sequence[Example], wants: Wants) -> Outputs:
        """Returns the outputs on every rank, in the examples' order, without gradients."""
        self.engine.policy.eval()
        per_rank, gathered = self._run_without_gradients(examples, wants)
        by_example: dict[int, Outputs] = {}
        for micro_batch, outputs in zip(chain(*per_rank), chain(*gathered), strict=True):
            by_example.update(zip(map(id, micro_batch), _split_by_example(micro_batch, outputs), strict=True))
        ordered = [by_example[id(example)] for example in examples]
        return {name: torch.cat([outputs[name] for outputs in ordered]) for name in ordered[0]}

    @torch.no_grad()
    def run_micro_batch(self, examples: Sequence[Example], wants: Wants = Wants()) -> Outputs:
        """Runs this rank's own examples as one micro-batch, whatever the token budget, without gradients."""
        self.engine.policy.eval()
        return self._forward(examples, wants)

    def expect(self, examples: Sequence[Example]) -> None:
        """Starts to load the images of this rank's share. Prompts have no share until their completions exist."""
        if self.engine.policy.is_vlm and all(example.target_count for example in examples):
            self._shard(examples, Wants())

    def _shard(self, examples: Sequence[Example], wants: Wants) -> list[list[MicroBatch]]:
        """Examples with different auxiliary models never share a micro-batch, nor a position in the ranks' lists."""
        per_rank: list[list[MicroBatch]] = [[] for _ in range(self.ranks.dp.size)]
        for name in dict.fromkeys(map(_get_own_aux_model, examples)):
            alike = [example for example in examples if _get_own_aux_model(example) == name]
            # The auxiliary models run on the same micro-batches as the policy, so those must fit every collator.
            aux_collators = [self.get_aux_model(each).collator for each in filter(None, [*wants.aux_models, name])]
            collator = max([self.collator, *aux_collators], key=lambda each: each.generality)
            sharded = shard_micro_batches(alike, collator, self.ranks.dp.size, self.token_budget)
            per_rank = [[*earlier, *later] for earlier, later in zip(per_rank, sharded, strict=True)]
        if self.engine.policy.is_vlm:
            self.engine.policy.input_embedder.prefetch(get_image_ids(chain(*per_rank[self.ranks.dp.rank])))
        return per_rank

    def _forward(self, examples: MicroBatch, wants: Wants, own_aux_model: str | None = None) -> Outputs:
        batch = self.collator.collate(examples or DUMMY_BATCH, self.ranks.device)
        if self.layer_cache:
            batch = self.layer_cache.complete(batch, examples)
        inputs = dict.fromkeys(wants.aux_models, examples)
        if own_aux_model:
            inputs[own_aux_model] = [Example(example.aux_input.sequences) for example in examples if example.aux_input]
        if inputs:
            states = {name: self.get_aux_model(name).compute_states(seen) for name, seen in inputs.items()}
            batch = replace(batch, targets=replace(batch.targets, aux_states=states))
        return self.engine.forward(batch, wants)

    def _list_own(self, per_rank: list[list[MicroBatch]]) -> list[tuple[MicroBatch, str | None]]:
        """Returns this rank's micro-batches, each with its examples' auxiliary model, which an empty one runs too."""
        at_once = zip(*per_rank, strict=True)
        return [(each[self.ranks.dp.rank], _get_own_aux_model(next(chain(*each)))) for each in at_once]

    def _backward(
        self,
        per_rank: list[list[MicroBatch]],
        wants: Wants,
        compute_loss: Callable[[int, Outputs], Tensor],
        accumulator: MetricAccumulator,
    ) -> None:
        micro_batches = self._list_own(per_rank)
        for index, (examples, aux_model) in enumerate(micro_batches):
            with self.engine.accumulating(is_last=index == len(micro_batches) - 1):
                outputs = dict(self._forward(examples, wants._replace(expert_counts=True), aux_model))
                if (counts := outputs.pop("expert_counts", None)) is not None and examples:
                    accumulator.add_expert_counts(counts)
                self.engine.backward(_zero_loss(outputs) + (compute_loss(index, outputs) if examples else 0))
                del outputs  # or what its graph still holds would last through the next forward pass

    def _train_in_two_passes(
        self, update: Update, per_rank: list[list[MicroBatch]], accumulator: MetricAccumulator
    ) -> None:
        """Trains on a loss that couples the examples of several micro-batches.

        The first pass computes all outputs without a graph, and the loss's gradient with respect to them. The second
        runs each micro-batch again, and sends its part of that gradient back through the model.
        """
        device = self.ranks.device
        # Restoring the random generators gives both passes the same dropout masks.
        with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            gathered = self._gather_outputs(per_rank, update.wants)
        for outputs in chain(*gathered):
            for tensor in outputs.values():
                tensor.requires_grad_(tensor.is_floating_point())
        self._compute_whole_loss(update, per_rank, gathered, accumulator).backward()

        def compute_surrogate(index: int, recomputed: Outputs) -> Tensor:
            first = gathered[self.ranks.dp.rank][index]
            products = [(recomputed[name] * old.grad).sum() for name, old in first.items() if old.grad is not None]
            return torch.stack(products).sum()

        self._backward(per_rank, update.wants, compute_surrogate, accumulator)

    def _run_without_gradients(
        self, examples: Sequence[Example], wants: Wants
    ) -> tuple[list[list[MicroBatch]], list[list[Outputs]]]:
        """Returns every rank's micro-batches, and their outputs."""
        return self._with_retries(examples, wants, lambda per_rank: (per_rank, self._gather_outputs(per_rank, wants)))

    def _gather_outputs(self, per_rank: list[list[MicroBatch]], wants: Wants) -> list[list[Outputs]]:
        local = [_to_device(self._forward(own, wants, model), "cpu") for own, model in self._list_own(per_rank)]
        return [[_to_device(outputs, self.ranks.device) for outputs in rank] for rank in self.ranks.dp.gather(local)]

    def _compute_whole_loss(
        self,
        update: Update,
        per_rank: list[list[MicroBatch]],
        gathered: list[list[Outputs]],
        accumulator: MetricAccumulator,
    ) -> Tensor:
        """Returns the loss over all examples. Every rank computes it, so only one adds it to the accumulator."""
        terms = _compute_terms(update, *_join_micro_batches(per_rank, gathered))
        if self.ranks.dp.rank == 0:
            accumulator.add(terms)
        return terms["loss"].sum() / update.count


def _get_own_aux_model(example: Example) -> str | None:
    return example.aux_input.model if example.aux_input else None


def _join_micro_batches(
    per_rank: list[list[MicroBatch]], gathered: list[list[Outputs]]
) -> tuple[list[Example], Outputs]:
    """Returns the examples of all ranks, and their outputs in the same order."""
    examples: list[Example] = []
    parts: list[Outputs] = []
    for micro_batch, outputs in zip(chain(*per_rank), chain(*gathered), strict=True):
        if micro_batch:
            examples += micro_batch
            parts.append(outputs)
    return examples, {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _record_examples(update: Update, examples: list[Example], outputs: Outputs, accumulator: MetricAccumulator) -> None:
    """Gives the accumulator each example's own terms. Of a coupled loss, only those with one value for each."""
    if update.coupled:
        terms = {
            name: values for name, values in update.terms(examples, outputs).items() if values.shape == (len(examples),)
        }
        own_terms: list[Terms] = [
            {name: values[index] for name, values in terms.items()} for index in range(len(examples))
        ]
    else:
        own_outputs = _split_by_example(examples, outputs)
        own_terms = [update.terms([example], own) for example, own in zip(examples, own_outputs, strict=True)]
    for example, each in zip(examples, own_terms, strict=True):
        accumulator.add_example(str(example.id), each)


def _compute_terms(update: Update, examples: Sequence[Example], outputs: Outputs) -> Terms:
    terms = update.terms(examples, outputs)
    if not isinstance(terms, Mapping) or not getattr(terms.get("loss"), "ndim", 0):
        raise UserError(
            'A stage\'s terms must be {"loss": ...}, with a value for each token or row, and not their mean.'
        )
    return terms


def _to_device(outputs: Outputs, device: torch.device | str) -> Outputs:
    return {name: tensor.to(device) for name, tensor in outputs.items()}


def _zero_loss(outputs: Outputs) -> Tensor:
    """Returns zero, with a graph through every output. ZeRO-3 needs all ranks to run the same backward pass."""
    return 0 * torch.stack([tensor.sum().float() for tensor in outputs.values() if tensor.requires_grad]).sum()


def _split_by_example(examples: MicroBatch, outputs: Outputs) -> list[Outputs]:
    if not examples:
        return []
    parts = [tensor.split([count_entries(example, name) for example in examples]) for name, tensor in outputs.items()]
    return [dict(zip(outputs, own, strict=True)) for own in zip(*parts, strict=True)]
