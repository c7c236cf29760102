"""The Python code that loads a saved model, for its card and for a run's closing lines. This needs no torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from harness.models.io.sources import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BUNDLED_BASE,
    CUSTOM_ADAPTER_CONFIG,
    MODULES_FILE,
    open_local_repo,
)
from harness.models.vlm.families import CUSTOM_LLAVA


@dataclass(frozen=True)
class LoadingSnippet:
    """Python statements, and the modules that they use."""

    modules: tuple[str, ...]
    statements: tuple[str, ...]

    @property
    def script(self) -> str:
        return "\n".join([*(f"import {module}" for module in self.modules), "", *self.statements])

    @property
    def line(self) -> str:
        return "; ".join(self.statements).removeprefix("model = ")


def make_loading_snippet(
    folder: Path, name: str, *, is_reward_model: bool, trust_remote_code: bool, config_dirs: Sequence[str] = ()
) -> LoadingSnippet:
    """Returns the code that loads the model in `folder` as `name`. It uses `harness.api` only where it has to.

    `config_dirs` hold the run's plug-ins, which only a custom adapter needs.
    """
    arguments = f"{name!r}, trust_remote_code=True" if trust_remote_code else repr(name)
    if (folder / CUSTOM_ADAPTER_CONFIG).exists():
        if config_dirs:
            arguments += f", config_dirs={list(config_dirs)!r}"
        return _make_api_snippet(arguments, gives_processor=has_processor(folder) and not is_reward_model)
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    is_multimodal = has_processor(folder) or _has_vision_modules(folder)
    if (folder / MODULES_FILE).exists():
        return LoadingSnippet(
            ("sentence_transformers",), (f"model = sentence_transformers.SentenceTransformer({arguments})",)
        )
    if needs_custom_class(folder) or (is_multimodal and is_reward_model):
        return _make_api_snippet(arguments, gives_processor=not is_reward_model)
    if is_multimodal:
        return _make_vlm_snippet(folder, name, arguments)
    if is_reward_model:
        return _make_reward_model_snippet(arguments, is_adapter=is_adapter)
    module, prefix = ("peft", "AutoPeftModel") if is_adapter else ("transformers", "AutoModel")
    return LoadingSnippet((module,), (f"model = {module}.{prefix}ForCausalLM.from_pretrained({arguments})",))


def _make_reward_model_snippet(arguments: str, *, is_adapter: bool) -> LoadingSnippet:
    if not is_adapter:
        call = f"transformers.AutoModelForSequenceClassification.from_pretrained({arguments})"
        return LoadingSnippet(("transformers",), (f"model = {call}",))
    # The score is read at the last token that is not padding, and the base model's config may name another pad token.
    tokenizer = f"tokenizer = transformers.AutoTokenizer.from_pretrained({arguments})"
    options = f"{arguments}, num_labels=1, pad_token_id=tokenizer.pad_token_id"
    model = f"model = peft.AutoPeftModelForSequenceClassification.from_pretrained({options})"
    return LoadingSnippet(("peft", "transformers"), (tokenizer, model))


def _make_api_snippet(arguments: str, *, gives_processor: bool) -> LoadingSnippet:
    second = "processor" if gives_processor else "tokenizer"
    return LoadingSnippet(("harness.api",), (f"model, {second} = harness.api.load({arguments})",))


def _make_vlm_snippet(folder: Path, name: str, arguments: str) -> LoadingSnippet:
    loader = "transformers.AutoModelForImageTextToText.from_pretrained"
    processor = (
        [f"processor = transformers.AutoProcessor.from_pretrained({arguments})"] if has_processor(folder) else []
    )
    if not (folder / ADAPTER_CONFIG).exists():
        return LoadingSnippet(("transformers",), (f"model = {loader}({arguments})", *processor))
    base = f"base = {loader}(peft.PeftConfig.from_pretrained({name!r}).base_model_name_or_path)"
    return LoadingSnippet(
        ("peft", "transformers"), (base, f"model = peft.PeftModel.from_pretrained(base, {name!r})", *processor)
    )


def has_processor(folder: Path) -> bool:
    return any(folder.glob("*processor_config.json"))


def needs_custom_class(folder: Path) -> bool:
    """Returns whether the model or its adapter has a structure for which transformers and PEFT have no class."""
    if (folder / CUSTOM_ADAPTER_CONFIG).exists():
        return True
    base = folder
    if (folder / BUNDLED_BASE).is_dir():
        base = folder / BUNDLED_BASE
    elif (folder / ADAPTER_CONFIG).exists():
        base = Path(json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
    return open_local_repo(base).config().get("model_type") == CUSTOM_LLAVA


def _has_vision_modules(folder: Path) -> bool:
    if not (folder / ADAPTER_CONFIG).exists():
        return "vision_config" in open_local_repo(folder).config()
    with safe_open(folder / ADAPTER_WEIGHTS, framework="numpy") as file:
        return any(".language_model." in name for name in file.keys())  # noqa: SIM118
