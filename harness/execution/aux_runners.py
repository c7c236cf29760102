"""The two ways in which an auxiliary model runs during training: with weights of its own, or on the policy's base."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.core.errors import UserError
from harness.core.types import AuxStates, Example, Outputs, Wants
from harness.execution.executor import Executor
from harness.models.adapters.switching import use_adapter
from harness.models.heads.own_head import compute_logits
from harness.models.packing.collate import Collator


@dataclass(frozen=True)
class SeparateAuxModel:
    """An auxiliary model with weights and an engine of its own."""

    executor: Executor
    with_head: PreTrainedModel | None
    """The model whose head gives its logits. It is None if nothing reads those."""

    @property
    def collator(self) -> Collator:
        return self.executor.collator

    def outputs(self, examples: Sequence[Example], wants: Wants) -> Outputs:
        return self.executor.outputs(examples, wants)

    def compute_states(self, micro_batch: Sequence[Example]) -> AuxStates:
        if self.with_head is None:
            raise UserError("Wants.aux_models names a model whose AuxModelSpec does not have reads='logits'.")
        return _compute_states(self.executor, micro_batch, partial(compute_logits, self.with_head))


@dataclass(frozen=True)
class SharedAuxModel:
    """An auxiliary model that is the policy's base with another adapter, or with none."""

    executor: Executor
    name: str

    @property
    def collator(self) -> Collator:
        return self.executor.collator

    def outputs(self, examples: Sequence[Example], wants: Wants) -> Outputs:
        with use_adapter(self.executor.engine.policy, self.name):
            return self.executor.outputs(examples, wants)

    def compute_states(self, micro_batch: Sequence[Example]) -> AuxStates:
        policy = self.executor.engine.policy
        was_training = policy.training
        with use_adapter(policy, self.name):
            states = _compute_states(self.executor, micro_batch, self._run_head)
        policy.train(was_training)
        return states

    def _run_head(self, hidden: Tensor) -> Tensor:
        policy = self.executor.engine.policy
        head = policy.lm.get_output_embeddings()
        was_training = head.training
        head.eval()
        with use_adapter(policy, self.name):
            logits = compute_logits(policy.lm, hidden)
        head.train(was_training)
        return logits


def _compute_states(executor: Executor, micro_batch: Sequence[Example], head: Callable[[Tensor], Tensor]) -> AuxStates:
    outputs = executor.run_micro_batch(micro_batch, Wants(log_probs=False, head_inputs=True))
    if "logits" in outputs:  # its head cannot run apart from its layers
        return AuxStates(outputs["logits"], nn.Identity())
    # On a GPU, autocast leaves a LayerNorm's output in fp32, and ZeRO calls the head without autocast.
    states = outputs["hidden_states"].to(executor.engine.precision.compute)
    return AuxStates(states, head)
