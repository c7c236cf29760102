"""Loading a `ModelSource`: its tokenizer, its meta model (the modules without weights), and its weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch.utils.hooks import RemovableHandle
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from harness.core.errors import HarnessError, UserError
from harness.core.types import IMAGE_TOKEN
from harness.models.adapters.constants import PEFT_WRAPPING
from harness.models.adapters.custom_adapter import build_saved_method
from harness.models.adapters.weight_deltas import has_adapter, load_delta, merge_adapter, prepare_for_delta
from harness.models.embedding.policy import EmbeddingPolicy, EncoderDict
from harness.models.families import REFUSED_FAMILIES
from harness.models.heads.value_head import SCORE_WEIGHT
from harness.models.introspection import get_vocabulary_module_names, is_multimodal
from harness.models.io.expansion import add_tokens, check_expansion, expand_layers, init_token_embeddings
from harness.models.io.sources import ModelSource
from harness.models.io.stored_quantized import (
    FORMAT_NAMES,
    StoredQuantization,
    load_dequantized,
    take_stored_quantization,
)
from harness.models.io.weight_transfer import transfer_weights
from harness.models.policy import Policy
from harness.models.tiny_model import get_auto_class
from harness.models.vlm.assemble import assemble_vlm, check_can_attach_vision
from harness.models.vlm.image_processing import ImageTiler, load_tiler
from harness.models.vlm.vision_encoders import is_vlm
from harness.storage.mmap_offload import Offloader, keep_in_memory
from harness.storage.result_manifest import RESULT_MANIFEST
from harness.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    """Returns the model's tokenizer, with the tokens that earlier runs added."""
    with wrap_load_errors(source, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=source.trust_remote_code)
    # Given only a config, transformers makes up a tokenizer that knows no text.
    knows_text = set(tokenizer.encode("a", add_special_tokens=False)) - set(tokenizer.all_special_ids)
    if not knows_text and not (source.tokenizer_folder / "tokenizer.json").exists():
        raise UserError(f"{source.key}: {source.tokenizer_folder} holds no tokenizer. Save the model's there.")
    tokenizer.chat_template = source.chat_template or _read_processor_template(source) or tokenizer.chat_template
    for delta in source.deltas:
        add_tokens(tokenizer, delta.expansion.tokens)
    add_tokens(tokenizer, [IMAGE_TOKEN] if source.expansion.vlm else [])
    return tokenizer


def _read_processor_template(source: ModelSource) -> str | None:
    """Returns the chat template of an older VLM, which keeps it in a file that the tokenizer does not read."""
    if not (source.is_vlm and (source.tokenizer_folder / "chat_template.json").exists()):
        return None
    with wrap_load_errors(source, "processor"):
        return ProcessorMixin.get_processor_dict(source.tokenizer_folder)[0].get("chat_template")


def load_meta_model(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase, *, is_reward_model: bool = False
) -> Policy:
    """Returns the meta model: the model's modules and buffers without weights, against which settings are checked."""
    lm = _build_meta_model(source, source.base.folder)
    if type(lm.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(lm.config, "is_decoder", False):
        raise UserError(f"{source.key}: {source.base.name} is an encoder. Name a causal model, or use stage=embed.")
    if getattr(lm.config, "is_encoder_decoder", False) and is_multimodal(lm):
        raise UserError(f"{source.key}: {source.base.name} is an encoder-decoder model. Name a causal one.")
    if reason := REFUSED_FAMILIES.get(lm.config.model_type):
        raise UserError(f"{source.key}: {source.base.name} cannot be trained: {reason}. Name another model.")
    new_token_ids = add_tokens(tokenizer, source.expansion.tokens)
    lm.tie_weights()
    tiler = _load_own_tiler(source, lm.config, tokenizer) if is_vlm(lm) else None
    meta_model = Policy(
        lm, tokenizer, source, is_reward_model=is_reward_model, new_token_ids=new_token_ids, tiler=tiler
    )
    if source.expansion.vlm:
        check_can_attach_vision(lm)
    _expand_meta_model(meta_model)
    return meta_model


def load_default_meta_model(source: ModelSource) -> Policy:
    """Returns the meta model of a language model with its own tokenizer."""
    return load_meta_model(source, load_tokenizer(source))


def _expand_meta_model(meta_model: Policy) -> None:
    source = meta_model.source
    for delta in source.deltas:
        if delta.custom_config:
            build_saved_method(delta, source)  # so that a missing plug-in is reported before any weights load
        prepare_for_delta(meta_model, delta, keep_in_memory)
    _expand(meta_model, keep_in_memory)
    if source.expansion.layers:
        check_expansion(meta_model.lm, source.trust_remote_code)


def load_embedding_meta_model(source: ModelSource) -> EmbeddingPolicy:
    """Returns the meta model of an embedding model. Its modules other than transformers do have their weights."""
    from harness.models.embedding.st_io import load_sentence_transformer

    assert source.embedding
    by_folder: dict[str, PreTrainedModel] = {}

    def transformer_in(subfolder: str) -> PreTrainedModel:
        by_folder[subfolder] = _build_meta_model(source, source.base.folder / subfolder)
        return by_folder[subfolder]

    with wrap_load_errors(source, "modules"):
        embedder = load_sentence_transformer(source, source.embedding, transformer_in)
    if source.expansion.layers and "" not in by_folder:
        raise UserError("model.expand_layers needs a model with one transformer, at the top of its folder. Remove it.")
    meta_model = EmbeddingPolicy(by_folder[""] if "" in by_folder else EncoderDict(by_folder), embedder, source)
    _expand_meta_model(meta_model)
    return meta_model


def _build_meta_model(source: ModelSource, folder: Path) -> PreTrainedModel:
    with wrap_load_errors(source, "config"), init_empty_weights(include_buffers=False):
        config = read_config(source, folder)
        kind = get_auto_class(config, embeds=bool(source.embedding))
        return kind.from_config(config, dtype=torch.float32, trust_remote_code=source.trust_remote_code)


def _load_own_tiler(source: ModelSource, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> ImageTiler:
    """Returns the image processing of a pretrained VLM."""
    if tokenizer.convert_tokens_to_ids(IMAGE_TOKEN) != config.image_token_id:
        raise UserError(f"{source.key}: its tokenizer's {IMAGE_TOKEN} is not the model's image token. Name another.")
    with wrap_load_errors(source, "processor"):
        return load_tiler(config, source.processor_folder, source.image_options)


def load_policy(meta_model: Policy, *, keep_last_adapter: bool, offload: Offloader) -> Policy:
    """Loads the weights into CPU memory, mapped from their files and in their stored dtype.

    The engine later casts and moves them one at a time. Tensors that have to be computed, such as stacked experts and
    merged layers, each go through `offload`. All adapters are merged, except the last if `keep_last_adapter` is set.
    """
    source = meta_model.source
    policy = meta_model.with_lm(_load_base(meta_model, offload))
    for delta in source.deltas:
        prepare_for_delta(policy, delta, offload)
        if delta.custom_config:  # its modules may give these buffers other names
            _copy_computed_buffers(meta_model.lm, policy.lm)
        load_delta(policy, delta)
        if not (has_adapter(policy) and keep_last_adapter and delta is source.deltas[-1]):
            policy.save_info.merged.append(delta)
            if has_adapter(policy):
                merge_adapter(policy, offload)
    _check_has_no_nan(policy)
    _expand(policy, offload)
    policy.save_info.needs_own_base = bool(policy.save_info.merged) or source.is_expanded
    _copy_computed_buffers(meta_model.lm, policy.lm)
    return policy


def _check_has_no_nan(policy: Policy) -> None:
    """Such a weight would otherwise show only as a diverged loss, and the learning rate would get the blame."""
    for name, weight in policy.lm.named_parameters():
        # The maximum takes one pass and no memory, and is NaN if any entry is.
        if weight.is_floating_point() and weight.element_size() > 1 and weight.numel() and weight.data.max().isnan():
            source = policy.source
            raise UserError(
                f"{source.key}: the weight {name} of {source.repositories[-1].name} holds NaN as it is loaded. "
                "Its files are damaged, or come from a run that diverged. Name another model or checkpoint."
            )


def _expand(policy: Policy, offload: Offloader) -> None:
    expand_layers(policy.lm, policy.source.expansion.layers, offload)
    assemble_vlm(policy, policy.source.expansion.vlm)
    init_token_embeddings(policy.lm, policy.new_token_ids)


def _load_base(meta_model: Policy, offload: Offloader) -> PreTrainedModel:
    meta_model.source.fetch_weights()
    folder = meta_model.source.base.folder
    if meta_model.source.base.is_from_scratch:
        return _init_from_scratch(meta_model.source, offload)
    if isinstance(meta_model.lm, EncoderDict):
        return EncoderDict({name: _load_transformer(meta_model, folder / name, offload) for name in meta_model.lm})
    return _load_transformer(meta_model, folder, offload)


def _init_from_scratch(source: ModelSource, offload: Offloader) -> PreTrainedModel:
    """Returns a randomly initialised model. Without a `scratch_init`, a checkpoint is about to replace its weights."""
    start = source.scratch_init
    config = read_config(source, source.base.folder)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(start.seed if start else 0)
        lm = get_auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=source.trust_remote_code)
    if (source.base.folder / "generation_config.json").exists():
        lm.generation_config = GenerationConfig.from_pretrained(source.base.folder)
    if start and start.has_weights:
        fresh = Policy(lm, None, source)
        trained, *other = (
            load_policy(load_default_meta_model(each), keep_last_adapter=False, offload=offload)
            for each in start.models
        )
        transfer_weights(
            start.transfer, fresh, trained, next(iter(other), fresh), keeps_vocabulary=start.keeps_vocabulary
        )
    for parameter in lm.parameters():
        parameter.data = offload(parameter.data)
    return lm.eval()


def _load_transformer(meta_model: Policy, folder: Path, offload: Offloader) -> PreTrainedModel:
    source = meta_model.source
    with wrap_load_errors(source, "weights"):
        config, stored = _read_config_and_quantization(source, folder)
        load = partial(
            get_auto_class(config, embeds=bool(source.embedding)).from_pretrained,
            folder,
            use_safetensors=True,
            use_kernels=False,  # they are downloaded, which fails on an offline node
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
        )
        if stored:
            log.info(
                "%s is stored in %s, and is dequantized.", source.base.name, FORMAT_NAMES[str(stored["quant_method"])]
            )
        with _offload_computed_weights(offload, min_dimensions=2 if stored else 3):
            lm, report = load_dequantized(load, config, stored) if stored else load(config=config, dtype="auto")
    is_from_run = RunFolder(source.base.folder.resolve().parent).holds_run()
    if is_from_run and (added := sorted(set(report["unexpected_keys"]) - {SCORE_WEIGHT, "lm_head.weight"})):
        raise UserError(
            f"{source.key}: {source.base.name} has {added[0]}, which a plug-in added. Only your own code can load it."
        )
    if is_from_run and not (source.base.folder / RESULT_MANIFEST).exists():
        # Format 1 stored the in-memory names. Forgetting that makes the next save use the published ones.
        lm._weight_conversions = None
    unneeded = {f"{name}.weight" for name in get_vocabulary_module_names(lm)[-1:] if meta_model.is_reward_model}
    for name in report["missing_keys"]:
        if name.startswith("pooler."):  # nothing reads BERT's pooler, but it is saved, so it must not be random
            lm.get_parameter(name).data.zero_()
            unneeded.add(name)
    if missing := sorted(set(report["missing_keys"]) - unneeded):
        raise UserError(
            f"{source.key}: {source.base.name} lacks {missing[0]}. Name a complete {_describe_kind(source)}."
        )
    return lm


def _describe_kind(source: ModelSource) -> str:
    return "text encoder" if source.embedding else "causal language model"


def read_config(source: ModelSource, folder: Path) -> PretrainedConfig:
    """Returns the transformers config in `folder`, with the attention implementation set, and unquantized."""
    return _read_config_and_quantization(source, folder)[0]


def _read_config_and_quantization(
    source: ModelSource, folder: Path
) -> tuple[PretrainedConfig, StoredQuantization | None]:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    stored = take_stored_quantization(source, config)
    # SDPA would silently skip soft-capping.
    caps_scores = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    if caps_scores and source.attention == "sdpa":
        raise UserError(f"model.attention=sdpa lacks the soft-capping that {source.base.name} uses. Remove it.")
    if source.embedding:
        config.use_cache = False
    # The config's own choices are ignored, as they may name kernels to download.
    config._attn_implementation = source.attention or ("eager" if caps_scores else None)
    config._experts_implementation = None
    return config, stored


def _offload_computed_weights(offload: Offloader, min_dimensions: int) -> RemovableHandle:
    """Offloads the weights that transformers computes while loading: stacked experts, and dequantized matrices."""

    def on_arrival(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> None:
        if parameter is None or type(parameter) is not torch.nn.Parameter or parameter.device.type != "cpu":
            return
        if parameter.ndim >= min_dimensions:
            parameter.data = offload(parameter.data)

    return torch.nn.modules.module.register_module_parameter_registration_hook(on_arrival)


def _copy_computed_buffers(meta_model: torch.nn.Module, lm: torch.nn.Module) -> None:
    """Restores the buffers that are in no file, such as Gemma's embedding scale, which loading rounded."""
    stored = meta_model.state_dict().keys()
    computed = {
        name: buffer for name, buffer in meta_model.named_buffers() if name not in stored and not buffer.is_meta
    }
    for name, _ in list(lm.named_buffers()):
        if (plain := PEFT_WRAPPING.sub(".", name)) in computed:
            owner, _, attribute = name.rpartition(".")
            setattr(lm.get_submodule(owner), attribute, computed[plain].clone())


@contextmanager
def wrap_load_errors(source: ModelSource, what: str) -> Iterator[None]:
    """Turns any error from loading `what` into a `UserError` that names the model."""
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:  # tokenizers and configs raise kinds of their own
        if "trust_remote_code" in str(error):
            how = "set model.trust_remote_code=true" if "." in source.key else "add --trust-remote-code"
            fix = f"If you have read and trust it, {how}."
            raise UserError(f"{source.key}: {source.base.name} comes with its own code. {fix}") from None
        can_name_another = what == "tokenizer" and source.key == "model.name"
        fix = "\nIf the model comes without a tokenizer, name one with model.tokenizer." if can_name_another else ""
        raise UserError(
            f"{source.key}: transformers cannot load the {what} of {source.base.name} as a {_describe_kind(source)}: "
            f"{' '.join(str(error).split())[:300]}{fix}"
        ) from None
