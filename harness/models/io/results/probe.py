"""A model's outputs on a few fixed examples, which show whether a reloaded model is the one that was trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Self, TypedDict

import numpy as np
import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from harness.core.types import Example, Outputs, Tokens, Wants
from harness.models.packing.collate import Batch, PaddedCollator
from harness.models.policy import Policy

NOISE_MARGIN = 6
"""Two probes of one model may differ by this many times their rounding noise."""
MIN_TOLERANCE = 1e-4
"""The tolerance that covers fp32 kernels which sum in a different order."""


class ProbeRow(TypedDict):
    """One example of the probe, as JSON values."""

    ids: list[int]
    supervised: list[bool]
    fields: dict[str, object]


@dataclass(frozen=True)
class ProbeRunner:
    """A way to run a policy's forward pass."""

    forward: Callable[[Batch, Wants], Outputs]
    device: torch.device
    dtype: torch.dtype
    """The dtype of its matmuls."""


@dataclass(frozen=True)
class OutputProbe:
    """The probe examples, a model's outputs on them, and how much rounding moves those outputs."""

    rows: list[ProbeRow]
    outputs: dict[str, list[float]]
    """By name: the log-probabilities or the embeddings, and the values of a value head."""
    noise: dict[str, float]
    """For each output, its mean change when the last bit of the input embeddings is perturbed."""

    @classmethod
    def take(cls, policy: Policy, runner: ProbeRunner, rows: list[ProbeRow] | None = None) -> Self:
        """Runs two forward passes on `rows`, or on the default examples. All ranks of an engine must call it."""
        rows = rows or _default_rows(policy)
        outputs = _compute_outputs(policy, runner, rows)
        with _perturb_embeddings(policy, _rounding_step(policy, runner)):
            perturbed = _compute_outputs(policy, runner, rows)
        noise = {name: float((perturbed[name] - values).abs().mean()) for name, values in outputs.items()}
        return cls(rows, {name: values.tolist() for name, values in outputs.items()}, noise)

    def describe(self) -> dict[str, object]:
        return asdict(self)

    def max_difference(self, other: "OutputProbe") -> float:
        return max(float(self._differences(other, name).max()) for name in self.outputs)

    def mean_difference(self, other: "OutputProbe") -> float:
        return max(float(self._differences(other, name).mean()) for name in self.outputs)

    def agrees_with(self, other: "OutputProbe") -> bool:
        """Returns whether the two differ by no more than their rounding explains."""
        return self.outputs.keys() == other.outputs.keys() and all(
            self._differences(other, name).mean()
            <= MIN_TOLERANCE + NOISE_MARGIN * (self.noise[name] + other.noise[name])
            for name in self.outputs
        )

    def _differences(self, other: "OutputProbe", name: str) -> np.ndarray:
        first = self.outputs[name]
        second = other.outputs.get(name, [])
        return np.abs(np.subtract(first, second)) if len(first) == len(second) else np.array([np.inf])


def _default_rows(policy: Policy) -> list[ProbeRow]:
    """Returns the policy's probe examples as JSON values, with one sequence in each row."""
    length = int(min(policy.hard_length_limit(), 2**16))
    return [
        {"ids": ids[:length].tolist(), "supervised": supervised[:length].tolist(), "fields": dict(example.fields)}
        for example in policy.probe_examples()
        for ids, supervised in example.sequences
    ]


def _to_example(row: ProbeRow) -> Example:
    return Example((Tokens(np.array(row["ids"]), np.array(row["supervised"])),), row["fields"])


@torch.no_grad()
def _compute_outputs(policy: Policy, runner: ProbeRunner, rows: Sequence[ProbeRow]) -> dict[str, Tensor]:
    wants = Wants(log_probs=not policy.is_reward_model, values=policy.value_head is not None)
    batch = policy.get_collator(PaddedCollator()).collate([_to_example(row) for row in rows], runner.device)
    policy.eval()
    # Compiled layers would be compiled again for the padded layout.
    with torch.compiler.set_stance("force_eager"):
        outputs = runner.forward(batch, wants)
    probed = {"main": policy.get_probe_output(outputs)}
    if wants.log_probs and wants.values:
        probed["values"] = outputs["values"]
    return {name: values.flatten().double().cpu() for name, values in probed.items()}


def _rounding_step(policy: Policy, runner: ProbeRunner) -> float:
    """Returns the relative size of the coarsest rounding in a forward pass."""
    dtypes = [runner.dtype]
    if runner.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
        dtypes.append(torch.float16)  # which has as many bits of precision
    if policy.save_info.quantized_as and policy.save_info.quantized_as["quantization"]["bits"] == 8:
        dtypes.append(torch.bfloat16)  # LLM.int8 rounds activations to about as many
    return max(torch.finfo(dtype).eps for dtype in dtypes)


@contextmanager
def _perturb_embeddings(policy: Policy, step: float) -> Iterator[None]:
    """Scales each entry of the embeddings' output by 1 + step or 1 - step, so that later sums round another way."""

    def perturb(module: nn.Module, arguments: object, output: Tensor) -> Tensor:
        signs = torch.randint(2, output.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        return output + output * (step * signs).to(output)

    with ExitStack() as hooks:
        for module in policy.modules():
            # PEFT's layer for trained token rows reads the table that it wraps without calling it.
            table = module.get_base_layer() if isinstance(module, TrainableTokensLayer) else module
            if isinstance(table, nn.Embedding | nn.EmbeddingBag):
                hooks.enter_context(module.register_forward_hook(perturb))
        yield
