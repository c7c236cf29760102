"""The scalar head that gives a reward model its score and PPO its values, and how files store it."""

import copy
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from harness.core.errors import UserError
from harness.models.io.sources import ModelSource

VALUE_HEAD = "value_head"
VALUE_HEAD_FILE = "value_head.safetensors"
TRL_HEAD_PREFIX = "v_head.summary"
SCORE_WEIGHT = "score.weight"
ADAPTER_SCORE_WEIGHT = "base_model.model.score.weight"


class ValueHead(nn.Linear):
    """A linear layer with one output."""

    def forward(self, hidden: Tensor) -> Tensor:
        """Computes in fp32, since losses take small differences of its outputs."""
        with torch.autocast(hidden.device.type, enabled=False):
            bias = None if self.bias is None else self.bias.float()
            return nn.functional.linear(hidden.float(), self.weight.float(), bias)[:, 0]


class StoredHead(NamedTuple):
    """The weights of a scalar head, as read from a model's files."""

    weight: Tensor
    bias: Tensor | None
    is_classifier: bool
    """Whether it was saved in place of the language-model head, and not beside it."""


def make_value_head(lm: PreTrainedModel, stored: StoredHead | None, *, bias: bool) -> ValueHead:
    """Returns a head with the stored weights. Any that are not stored start at zero."""
    lm_head = lm.get_output_embeddings()
    width = getattr(lm_head, "original_module", lm_head).weight.shape[1]
    head = ValueHead(width, 1, bias)
    with torch.no_grad():
        for name, parameter in head.named_parameters():
            value = getattr(stored, name, None)
            if value is None:
                parameter.zero_()
            else:
                parameter.copy_(value)
    return head


def read_stored_head(source: ModelSource) -> StoredHead | None:
    """Returns the head of the last adapter or checkpoint, or of the base if the source has neither."""
    files = sorted(source.repositories[-1].folder.glob("*.safetensors"))
    if source.deltas and (origin := source.deltas[-1].origin):
        weight, bias = _read_tensors(source, files, (f"{VALUE_HEAD}.weight", f"{VALUE_HEAD}.bias"))
        return None if weight is None else StoredHead(weight, bias, origin["is_reward_model"])
    weight, bias = _read_tensors(source, files, (f"{TRL_HEAD_PREFIX}.weight", f"{TRL_HEAD_PREFIX}.bias"))
    scores = _read_tensors(source, files, (SCORE_WEIGHT, ADAPTER_SCORE_WEIGHT))
    score = next((tensor for tensor in scores if tensor is not None and len(tensor) == 1), None)
    if score is not None:
        return StoredHead(score, None, is_classifier=True)
    return None if weight is None else StoredHead(weight, bias, is_classifier=False)


def _read_tensors(source: ModelSource, files: list[Path], names: tuple[str, ...]) -> list[Tensor | None]:
    found: dict[str, Tensor] = {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                found |= {name: tensors.get_tensor(name) for name in set(names) & set(tensors.keys())}
        except SafetensorError as error:
            raise UserError(f"{source.key}: cannot read {file}: {error}. Name another.") from None
    return [found.get(name) for name in names]


def to_classifier_config(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    """Returns a copy of the config, for a sequence classifier with one label."""
    config = copy.deepcopy(config)
    kind = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    config.num_labels = 1
    config.architectures = [kind.__name__] if kind else None
    config.get_text_config().pad_token_id = with_distinct_pad_token(tokenizer).pad_token_id
    return config


def with_distinct_pad_token(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Returns a copy whose pad token occurs in no conversation, since a classifier scores the last other token."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    used = tokenizer.apply_chat_template(turns, tokenize=False) + (tokenizer.eos_token or "")
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    rarest = tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size - 3, tokenizer.vocab_size)))[::-1]
    tokenizer = copy.deepcopy(tokenizer)
    candidates = filter(None, (tokenizer.pad_token, *special, *rarest))
    tokenizer.pad_token = next(token for token in candidates if token not in used)
    return tokenizer
