"""Writes a full model and its tokenizer, in the format of transformers."""

import copy
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from harness.models.adapters.constants import PEFT_WRAPPING
from harness.models.adapters.weight_deltas import has_adapter
from harness.models.heads.value_head import (
    SCORE_WEIGHT,
    to_classifier_config,
    with_distinct_pad_token,
)
from harness.models.introspection import (
    is_multimodal,
)
from harness.models.io.fp32_weights import stays_in_fp32
from harness.models.io.full_weights import write_weights
from harness.models.policy import Policy


def write_tokenizer_files(policy: Policy, folder: Path, is_classifier: bool) -> None:
    """Writes the tokenizer, the generation config and the image processor."""
    if is_classifier:
        with_distinct_pad_token(policy.tokenizer).save_pretrained(folder)
    elif not policy.source.embedding:  # whose modules save their own
        policy.lm.generation_config.to_json_file(folder / "generation_config.json")
        policy.tokenizer.save_pretrained(folder)
    if policy.tiler:
        policy.tiler.save(policy.tokenizer, folder)
    elif is_multimodal(policy.lm) and not has_adapter(policy):  # a server loads its processor too
        for file in policy.source.base.folder.glob("*processor_config.json"):
            shutil.copyfile(file, folder / file.name)
    if (folder / "tokenizer_config.json").exists():
        for file in policy.source.sentencepiece_files():
            shutil.copyfile(file, folder / file.name)


def write_full_model(
    policy: Policy, weights: Iterable[tuple[str, Tensor]], folder: Path, score: Tensor | None = None
) -> None:
    """Writes a full model, which is a sequence classifier if it has a `score` weight."""
    config = copy.deepcopy(policy.lm.config)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        yield from _persistent_buffers(policy)
        for name, tensor in weights:
            if tensor.ndim > 1 and not stays_in_fp32(policy.lm, name, torch.float16):
                config.dtype = tensor.dtype
            yield PEFT_WRAPPING.sub(".", name).removeprefix("lm."), tensor
        if score is not None:
            yield SCORE_WEIGHT, score.to(config.dtype)

    write_weights(policy.lm, tensors(), folder)
    head, embedding = (
        getattr(module, "original_module", module)
        for module in (policy.lm.get_output_embeddings(), policy.lm.get_input_embeddings())
    )
    if head and head.weight is not embedding.weight:  # merging an adapter can untie them
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.architectures = [type(policy.lm).__name__]
    (config if score is None else to_classifier_config(config, policy.tokenizer)).save_pretrained(folder)
    write_tokenizer_files(policy, folder, is_classifier=score is not None)
    if policy.source.trust_remote_code:
        for file in policy.source.base.folder.glob("*.py"):
            shutil.copyfile(file, folder / file.name)


def _persistent_buffers(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in policy.lm.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            is_stored = name.rpartition(".")[2] not in module._non_persistent_buffers_set
            if is_stored and ".trainable_tokens_" not in name and not (policy.adapter and name.endswith(".default")):
                yield PEFT_WRAPPING.sub(".", name), buffer
