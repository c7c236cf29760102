"""How a completion's tokens are drawn, and when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from harness.core.sampler import FinishReason, Sample, SampleRequest, SamplingParams, Seed
from harness.models.packing.segments import to_device


@dataclass
class OpenCompletion:
    """A completion while it is being sampled."""

    request: SampleRequest
    noise: np.ndarray
    """A uniform number for each token that it may have."""
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def append(self, token: int, log_prob: float, tokenizer: PreTrainedTokenizerBase) -> None:
        """Adds a token, unless the completion has already ended."""
        if not self.finish_reason:
            self.ids.append(token)
            self.log_probs.append(log_prob)
            if token in self.request.params.stop_token_ids or self._has_stop_string(tokenizer):
                self.finish_reason = "stop"
            elif len(self.ids) >= self.request.max_new_tokens:
                self.finish_reason = "length"

    def _has_stop_string(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        if not (texts := self.request.params.stop_strings):
            return False
        window = max(len(text.encode()) for text in texts) + 1  # a token has at least one byte
        tail = tokenizer.decode(self.ids[-window:], skip_special_tokens=True)
        return any(text in tail for text in texts)

    def close(self) -> Sample:
        assert self.finish_reason
        return Sample(np.array(self.ids, dtype=np.int32), np.array(self.log_probs, np.float32), self.finish_reason)


def open_completions(request: SampleRequest) -> list[OpenCompletion]:
    return [
        OpenCompletion(request, noise) for noise in uniform_noise(request.seed, (request.n, request.max_new_tokens))
    ]


def append_next_tokens(
    completions: Sequence[OpenCompletion], logits: Tensor, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Samples one more token for each completion from its row of the logits, and waits for the device."""
    noise = to_device(np.array([each.noise[len(each.ids)] for each in completions]), logits.device, np.float64)
    drawn = torch.stack([each.double() for each in sample_token(logits, noise, completions[0].request.params)], dim=1)
    for completion, (token, log_prob) in zip(completions, drawn.tolist(), strict=True):
        completion.append(int(token), log_prob, tokenizer)


def uniform_noise(seed: Seed, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the uniform numbers that follow the seed's position in its stream."""
    bits = np.random.PCG64(0)
    bits.state = {
        "bit_generator": "PCG64",
        "state": {"state": seed.state, "inc": seed.increment},
        "has_uint32": 0,
        "uinteger": 0,
    }
    return np.random.Generator(bits.advance(seed.offset)).random(shape)


def sample_token(logits: Tensor, uniform: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its log-probability. It is where the cumulative probability passes `uniform`."""
    logits = logits.float() / params.temperature
    candidates = None
    if params.top_k or params.top_p < 1:
        logits, candidates = logits.topk(min(params.top_k or logits.shape[1], logits.shape[1]))
    probs = logits.softmax(dim=-1)
    if params.top_p < 1:
        probs = probs.masked_fill(probs.cumsum(dim=-1) - probs >= params.top_p, 0)
    cumulative = probs.cumsum(dim=-1, dtype=torch.float64)
    total = cumulative[:, -1:]
    indices = (cumulative <= uniform[:, None] * total).sum(dim=-1, keepdim=True)  # 0 where the logits are NaN
    tokens = indices if candidates is None else candidates.gather(1, indices)
    log_probs = (probs.gather(1, indices) / total).log().float()
    return tokens[:, 0], log_probs[:, 0]
