"""Writes tiny random models with the architectures of a run's models."""

from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from harness.models.embedding.policy import EncoderDict
from harness.models.heads.value_head import SCORE_WEIGHT
from harness.models.io.writing.writer import write_model
from harness.models.policy import Policy
from harness.models.tiny_model import build_shallow_transformer, build_tiny_model


def save_tiny_model(
    meta_model: Policy, tokenizer: PreTrainedTokenizerBase, folder: Path, seed: int, *, dropout: bool
) -> Path:
    """Writes a tiny model of the meta model's architecture, and returns its folder."""
    if meta_model.source.embedding:
        _save_shallow_embedding_model(meta_model, folder, seed, dropout=dropout)
        return folder
    model = build_tiny_model(meta_model.lm.config, meta_model.source.trust_remote_code, seed, dropout=dropout)
    state = model.state_dict()
    if meta_model.is_reward_model and meta_model.source.key != "model.name":  # the policy makes its own head
        width = model.get_output_embeddings().weight.shape[1]
        state[SCORE_WEIGHT] = torch.randn(1, width) / width**0.5
    model.save_pretrained(folder, state_dict=state)
    tokenizer.save_pretrained(folder)
    if meta_model.tiler:
        meta_model.tiler.save(tokenizer, folder)
    return folder


def _save_shallow_embedding_model(meta_model: Policy, folder: Path, seed: int, *, dropout: bool) -> None:
    torch.manual_seed(seed)
    if isinstance(meta_model.lm, EncoderDict):
        lm = EncoderDict(
            {name: build_shallow_transformer(meta_model.lm[name], dropout=dropout) for name in meta_model.lm}
        )
    else:
        lm = build_shallow_transformer(meta_model.lm, dropout=dropout)
    policy = meta_model.with_lm(lm)
    folder.parent.mkdir(parents=True, exist_ok=True)
    write_model(policy, lambda names: ((name, policy.get_parameter(name).data) for name in names), folder, folder)
