"""Writing a model or an adapter in the format of transformers, PEFT or the method's own hooks."""

import copy
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from peft import get_peft_model_state_dict
from torch import Tensor, nn

from harness.models.adapters import pissa
from harness.models.adapters.constants import ADAPTER_PARAMETER, PEFT_WRAPPING, PeftConfigDict
from harness.models.adapters.custom_adapter import get_peft_buffers, get_stored_buffers
from harness.models.adapters.published_names import get_published_renaming
from harness.models.adapters.renaming import PEFT_PREFIX, ModuleRenaming
from harness.models.adapters.weight_deltas import has_adapter
from harness.models.embedding.policy import EMBEDDER, EmbeddingPolicy, EncoderDict
from harness.models.heads.value_head import (
    ADAPTER_SCORE_WEIGHT,
    SCORE_WEIGHT,
    TRL_HEAD_PREFIX,
    VALUE_HEAD,
    VALUE_HEAD_FILE,
    to_classifier_config,
    with_distinct_pad_token,
)
from harness.models.introspection import (
    get_running_statistics,
    get_untied_head_parameters,
    get_vocabulary_module_names,
    is_multimodal,
)
from harness.models.io.fp32_weights import stays_in_fp32
from harness.models.io.full_weights import write_weights
from harness.models.io.records import CheckpointOrigin, CustomAdapterConfig
from harness.models.io.results.history import TrainingHistory
from harness.models.io.results.probe import OutputProbe
from harness.models.io.sources import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BUNDLED_BASE,
    CUSTOM_ADAPTER_CONFIG,
    QUANTIZATION_FILE,
    ModelRepo,
)
from harness.models.policy import Policy
from harness.storage.result_manifest import ResultManifest
from harness.storage.stable_links import make_stable_link
from harness.storage.tensors import save_tensors

GatherWeights = Callable[[Iterable[str]], Iterator[tuple[str, Tensor]]]
"""Yields the full tensor for each parameter name. Under a sharding engine, all ranks must call it."""


class SavedParameters(NamedTuple):
    """The names of the parameters that `write_model` gathers, in its order. Other ranks must gather the same."""

    head: list[str]
    """Those of a value head, or of an embedding model's modules outside its transformer."""
    main: list[str]
    """Those of the adapter, or of the full model."""
    base: list[str]
    """Those of the base model, if it is saved beside a PEFT adapter."""


def list_saved_parameters(policy: Policy) -> SavedParameters:
    head = [name for name, _ in policy.named_parameters() if name.startswith((f"{VALUE_HEAD}.", f"{EMBEDDER}."))]
    if custom := policy.save_info.custom_adapter:
        names = custom.tensor_names.union(policy.checkpoint_param_names())
        return SavedParameters(head, [name for name, _ in policy.lm.named_parameters("lm") if name in names], [])
    base = {
        name: tensor
        for name, tensor in policy.lm.named_parameters("lm")
        if _belongs_to_full_model(policy, name) and tensor.is_floating_point()  # quantized weights are bytes
    }
    if not policy.adapter:
        unused = get_untied_head_parameters(policy.lm) if policy.is_reward_model else set()
        return SavedParameters(head, [name for name, tensor in base.items() if tensor not in unused], [])
    adapter = [name for name in policy.checkpoint_param_names() if name not in head]
    return SavedParameters(head, adapter, list(base) if policy.save_info.needs_own_base else [])


def _belongs_to_full_model(policy: Policy, name: str) -> bool:
    """Where PEFT keeps a module and a trainable copy of it, only one of them is saved under the module's name."""
    return not ADAPTER_PARAMETER.search(name) if policy.adapter else ".original_module." not in name


def find_unsaved_parameters(policy: Policy) -> list[str]:
    """Returns the names of the parameters that train, but that `write_model` would leave out."""
    head, main, base = list_saved_parameters(policy)
    if _is_peft_adapter(policy) and policy.adapter.active_peft_config.peft_type == "LORA":
        # PEFT chooses the tensors of an adapter by their names, so each one's index can take its place.
        indices = {name.replace(pissa.TRAINED, "weight"): torch.tensor([index]) for index, name in enumerate(main)}
        chosen = _to_peft_state(policy, {name: index for name, index in indices.items() if name.startswith("lm.")})
        main = [main[int(index)] for index in chosen.values()]
    saved = {*head, *main, *base}
    return [name for name in policy.ever_trainable_names() if name not in saved]


def _is_peft_adapter(policy: Policy) -> bool:
    return bool(policy.adapter) and not policy.save_info.custom_adapter


def make_manifest(
    policy: Policy, history: TrainingHistory, probe: OutputProbe, base_fingerprint: str, precision: str | None
) -> ResultManifest:
    """Returns the manifest for what `write_model` writes."""
    has_local_base = has_adapter(policy) and not policy.save_info.needs_own_base and not policy.source.base.revision
    fingerprint = base_fingerprint if has_local_base else None
    renamed = dict(_adapter_renaming(policy).prefixes)
    return ResultManifest(
        dict(history), probe.describe(), fingerprint, renamed, policy.save_info.plugin_tensors, precision
    )


def write_model(
    policy: Policy, gather: GatherWeights, folder: Path, final_folder: Path, base_fingerprint: str = ""
) -> None:
    """Writes the policy's adapter, or else its full model, into a new folder that will be renamed to `final_folder`.

    Given the fingerprint of its base, an adapter refers to that base by a link that outlives changes to the base's run.
    """
    folder.mkdir()
    names = list_saved_parameters(policy)
    head = {name.partition(".")[2]: tensor.cpu() for name, tensor in gather(names.head)}
    score = head["weight"] if policy.is_reward_model else None
    if isinstance(policy, EmbeddingPolicy):
        folders = policy.save_modules(head, folder)
        if isinstance(policy.lm, EncoderDict):
            _write_each_transformer(policy, gather, names.main, folders)
            return
    elif head and score is None:
        save_tensors({f"{TRL_HEAD_PREFIX}.{name}": tensor for name, tensor in head.items()}, folder / VALUE_HEAD_FILE)
    if not has_adapter(policy):
        write_full_model(policy, gather(names.main), folder, score)
        return
    write_adapter = _write_peft_adapter if _is_peft_adapter(policy) else _write_custom_adapter
    write_adapter(
        policy, gather(names.main), folder, _get_base_reference(policy, final_folder, base_fingerprint), score
    )
    if policy.save_info.quantized_as:
        (folder / QUANTIZATION_FILE).write_text(json.dumps(policy.save_info.quantized_as, indent=2))
    _write_tokenizer_files(policy, folder, is_classifier=score is not None)
    if policy.save_info.needs_own_base:
        _write_bundled_base(policy, gather, names.base, folder / BUNDLED_BASE)


def _write_bundled_base(policy: Policy, gather: GatherWeights, names: list[str], folder: Path) -> None:
    folder.mkdir()
    if custom := policy.save_info.custom_adapter:
        assert custom.base
        # Merged layers are in fp32, and a model is loaded in one dtype.
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in custom.base.parameters() if tensor.ndim > 1})
        weights = (
            (name, tensor.to(torch.promote_types(tensor.dtype, dtype)))
            for name, tensor in custom.base.named_parameters("lm")
        )
        write_full_model(policy.with_lm(custom.base), weights, folder)
    else:
        write_full_model(policy, chain(policy.save_info.unquantized.items(), gather(names)), folder)


def _write_each_transformer(
    policy: Policy, gather: GatherWeights, names: list[str], folders: Mapping[nn.Module, Path]
) -> None:
    for subfolder, model in policy.lm.items():
        prefix = f"lm.{subfolder}."
        own = gather(name for name in names if name.startswith(prefix))
        weights = ((name.removeprefix(prefix), tensor) for name, tensor in own)
        write_full_model(Policy(model, None, policy.source), weights, folders[model])


def describe_origin(policy: Policy) -> CheckpointOrigin:
    """Returns the record of the model that a checkpoint's weights apply to."""
    source = policy.source
    added_tokens = {} if source.embedding else policy.tokenizer.added_tokens_decoder
    # The checkpoint replaces a continued adapter, so it must also record what that adapter added.
    unmerged = source.deltas[len(policy.save_info.merged) :]
    expansions = [source.expansion, *(delta.expansion for delta in unmerged)]
    origin: CheckpointOrigin = {
        "name": None if source.scratch_init else source.base.name,
        "revision": source.base.revision,
        "merged": [(delta.repository.name, delta.repository.revision) for delta in policy.save_info.merged],
        "growth": {
            "tokens": [added_tokens[index].content for index in sorted(added_tokens)],
            "layers": sum(each.layers for each in expansions),
            "joining": next((each.vlm.describe() for each in expansions if each.vlm), None),
        },
        "quantization": policy.save_info.quantized_as,
        "is_reward_model": policy.is_reward_model,
        "vocabulary": getattr(policy.config, "vocab_size", None),
        "adapter_config": _describe_peft_adapter(policy, source.base) if _is_peft_adapter(policy) else None,
        "chat_template": getattr(policy.tokenizer, "chat_template", None),
        "tokenizer": (source.tokenizer.name, source.tokenizer.revision) if source.tokenizer else None,
        "image_options": source.image_options,
        "embedding": policy.describe() if isinstance(policy, EmbeddingPolicy) else None,
    }
    if policy.save_info.custom_adapter:
        origin["custom_adapter"] = _describe_custom_adapter(policy, source.base)
    return origin


def _describe_custom_adapter(policy: Policy, base: ModelRepo) -> CustomAdapterConfig:
    assert policy.save_info.custom_adapter
    return {
        "method": policy.save_info.custom_adapter.method.settings.model_dump(mode="json"),
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "vocab_size": getattr(policy.config, "vocab_size", None),
        "lora": _describe_peft_adapter(policy, base) if policy.adapter else None,
    }


def _describe_peft_adapter(policy: Policy, base: ModelRepo) -> PeftConfigDict:
    values = policy.adapter.active_peft_config.to_dict()
    if values.get("ensure_weight_tying") and values["modules_to_save"]:  # PEFT drops the head, but needs it to load
        values["modules_to_save"] = list(
            dict.fromkeys([*values["modules_to_save"], *get_vocabulary_module_names(policy.lm)])
        )
    values |= {"base_model_name_or_path": base.name, "revision": base.revision, "inference_mode": True}
    return {key: sorted(value) if isinstance(value, set) else value for key, value in values.items()}


def _get_base_reference(policy: Policy, final_folder: Path, fingerprint: str) -> ModelRepo:
    """Returns the base model under the name by which the saved adapter refers to it."""
    if policy.save_info.needs_own_base:
        return ModelRepo(str(final_folder / BUNDLED_BASE), final_folder / BUNDLED_BASE)
    base = policy.source.base
    return replace(base, name=make_stable_link(base.name, fingerprint)) if fingerprint else base


def _write_peft_adapter(
    policy: Policy, weights: Iterable[tuple[str, Tensor]], folder: Path, base: ModelRepo, score: Tensor | None
) -> None:
    statistics = [item for item in get_running_statistics(policy).items() if ".modules_to_save." in item[0]]
    buffers = (*pissa.get_fixed_halves(policy), *statistics, *get_peft_buffers(policy).items())
    tensors = {name: tensor.cpu() for name, tensor in (*weights, *buffers)}
    renaming = _adapter_renaming(policy)
    state = renaming.tensors(_to_peft_state(policy, tensors))
    if policy.source.embedding:  # sentence-transformers drops DoRA's magnitudes without this suffix. PEFT takes both
        state = {re.sub(r"(?<=lora_magnitude_vector)$", ".weight", name): tensor for name, tensor in state.items()}
    _write_adapter_file(state, score, folder)
    config = renaming.config(_describe_peft_adapter(policy, base))
    if score is not None:
        config |= {"task_type": "SEQ_CLS", "modules_to_save": [*(config.get("modules_to_save") or ()), "score"]}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def _write_custom_adapter(
    policy: Policy, weights: Iterable[tuple[str, Tensor]], folder: Path, base: ModelRepo, score: Tensor | None
) -> None:
    assert policy.save_info.custom_adapter
    tensors = {name: tensor.cpu() for name, tensor in (*weights, *get_stored_buffers(policy).items())}
    tensors = {name.removeprefix("lm."): tensor for name, tensor in pissa.join_halves(tensors)}
    (folder / CUSTOM_ADAPTER_CONFIG).write_text(json.dumps(_describe_custom_adapter(policy, base), indent=2))
    state = policy.save_info.custom_adapter.method.save(policy, tensors, folder)
    _write_adapter_file(state, score, folder)


def _write_adapter_file(state: Mapping[str, Tensor], score: Tensor | None, folder: Path) -> None:
    # One tensor may be there under several names, and safetensors rejects tensors that share memory.
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in state.items()}
    if score is not None:
        tensors[ADAPTER_SCORE_WEIGHT] = score
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)


def _adapter_renaming(policy: Policy) -> ModuleRenaming:
    """Returns the renaming to the base's names. A bundled base is the language model alone, and needs none."""
    if _is_peft_adapter(policy) and not policy.save_info.needs_own_base:
        return get_published_renaming(policy)
    return ModuleRenaming({})


def _to_peft_state(policy: Policy, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns those of the tensors that belong in an adapter's file, under the names that they have there."""
    own_names = {
        tensor: f"{PEFT_PREFIX}{name.removeprefix('lm.')}"
        for name, tensor in chain(policy.named_parameters(), policy.named_buffers())
    }
    state = {f"{PEFT_PREFIX}{name.removeprefix('lm.')}": tensor for name, tensor in pissa.join_halves(tensors)}
    # PEFT wants a tied weight under both names, and a tensor that layers share under the name in its own wrapper.
    every_name = chain(
        policy.adapter.named_parameters(remove_duplicate=False), policy.adapter.named_buffers(remove_duplicate=False)
    )
    for name, tensor in every_name:
        if name not in state and own_names.get(tensor) in state:
            state[name] = state[own_names[tensor]]
    # FRoD keeps its fixed projections in the wrapper alone.
    state |= {name: buffer for name, buffer in policy.adapter.named_buffers() if buffer not in own_names}
    return dict(get_peft_model_state_dict(policy.adapter, state, save_embedding_layers=False))


def _write_tokenizer_files(policy: Policy, folder: Path, is_classifier: bool) -> None:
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
    _write_tokenizer_files(policy, folder, is_classifier=score is not None)
    if policy.source.trust_remote_code:
        for file in policy.source.base.folder.glob("*.py"):
            shutil.copyfile(file, folder / file.name)


def _persistent_buffers(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in policy.lm.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            is_stored = name.rpartition(".")[2] not in module._non_persistent_buffers_set
            if is_stored and ".trainable_tokens_" not in name and not (policy.adapter and name.endswith(".default")):
                yield PEFT_WRAPPING.sub(".", name), buffer
