"""Finds the files of every source and split of a run."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from harness.core.errors import UserError
from harness.data.settings import DEFAULT_SOURCE, DataSettings, EvalSourceSettings, SourceSettings
from harness.data.sources.resolve import ResolvedFiles, resolve_files, resolve_token_stream
from harness.storage.cache import get_cache_root

log = logging.getLogger(__name__)

ROLES = ("train", "eval", "test")
HELD_OUT = ROLES[1:]


@dataclass(frozen=True)
class SplitSource:
    """The files of one source for one role (`train`, `eval` or `test`), with the settings to parse them by."""

    source: str
    """The name of the source."""
    role: str
    resolved: ResolvedFiles
    source_settings: SourceSettings

    @property
    def is_main(self) -> bool:
        """Whether these are the files that the source's `path` names, as opposed to its `eval_path`, say."""
        return self.role == "train" or isinstance(self.source_settings, EvalSourceSettings)


def resolve_split_sources(settings: DataSettings, *, to_train: bool = True) -> list[SplitSource]:
    """Finds the files of every source. This is quick and needs no tokenizer, so a mistyped path fails early.

    An evaluation (`to_train=False`) tolerates missing training data, unless some rows are held out of it.
    """
    needs_training_rows = to_train or bool(settings.held_out_fractions)
    sources: dict[str, SourceSettings] = {DEFAULT_SOURCE: settings, **settings.sources}
    cache = get_cache_root(settings.cache_dir)
    origins = []
    for role in ROLES:
        for name, source in sources.items():
            if resolved := _resolve_if_present(source, role, cache, is_needed=needs_training_rows or role != "train"):
                origins.append(SplitSource(name, role, resolved, source))
    if resolved := _resolve_eval_source(settings.eval_source, cache):
        origins.append(SplitSource(DEFAULT_SOURCE, "eval", resolved, settings.eval_source))
    if not settings.eval_fraction and not any(origin.role == "eval" for origin in origins):
        origins += _find_stream_validation(origins, settings)
    return origins


def _resolve_eval_source(source: EvalSourceSettings, cache: Path) -> ResolvedFiles | None:
    if source.is_token_stream:
        return resolve_token_stream(str(source.path), "eval")
    return resolve_files(source, "train", cache)  # its `path` names the rows, as a training source's does


def _resolve_if_present(source: SourceSettings, role: str, cache: Path, *, is_needed: bool) -> ResolvedFiles | None:
    try:
        return resolve_files(source, role, cache)
    except UserError:
        if is_needed:
            raise
    log.info("The training rows are not at %s, so no overlap with them is looked for.", source.path)
    return None


def _find_stream_validation(origins: list[SplitSource], settings: DataSettings) -> list[SplitSource]:
    """Returns the validation data that manifests and generated sources bring with them."""
    validation = []
    for origin in origins:
        if origin.role == "train" and origin.resolved.ready:
            resolved = resolve_token_stream(origin.resolved.name, "eval")
            has_data = settings.automata.eval_documents if resolved.ready == "automata" else resolved.files
            if has_data:
                validation.append(replace(origin, role="eval", resolved=resolved))
    return validation
