"""The `data` settings for `harness eval`: those of the run, combined with the files that the command line names."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from harness.cli.run_args import StoredConfig, reset_inherited_keys
from harness.core.errors import UserError
from harness.data.settings import HELD_OUT_LOCATION_KEYS, LOCATION_KEYS, DataSettings, SourceSettings
from harness.data.sources.resolve import is_on_hub, resolve_files
from harness.data.sources.split_sources import resolve_split_sources
from harness.settings.composition.overrides import Override
from harness.settings.validation import to_section
from harness.storage.cache import cached_file_hash, get_cache_root
from harness.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

SPLITTING_KEYS = ("eval_fraction", "test_fraction", "split_seed", "split_by", "hold_out")
"""The keys under `data` that take a validation or a test split out of the training data."""
TRAINING_PATH = "data.path"
NEW_FILE_KEYS = frozenset({"data.eval_path", "data.test_path", "data.eval_source.path"})
TRAINING_LOCATION_KEYS = frozenset(f"data.{key}" for key in LOCATION_KEYS.difference(HELD_OUT_LOCATION_KEYS))
HUB_SPLIT_KEYS = frozenset(f"data.{key}" for key in LOCATION_KEYS.difference({"path", "eval_path", "test_path"}))
"""The keys that choose among the splits of a Hub dataset. They mean the same as in training."""


def resolve_eval_data(
    data: StoredConfig, run: RunFolder, overrides: Sequence[Override]
) -> tuple[StoredConfig, list[Override]]:
    """Returns the `data` group to start from, and the overrides that are still to be applied to it."""
    keys = {override.key for override in overrides}
    names_only_tasks = "eval.lm_eval" in keys and not any(key.startswith("data.") for key in keys)
    if names_only_tasks and not _can_be_located(data):
        return _drop_eval_splits(data), list(overrides)
    if keys.isdisjoint(NEW_FILE_KEYS | HUB_SPLIT_KEYS):
        overrides = [_redirect_to_test_path(override, data, run) for override in overrides]
        keys = {override.key for override in overrides}
    if TRAINING_PATH in keys:
        data = {**data, "sources": {}}
    if keys.isdisjoint(NEW_FILE_KEYS):
        return reset_inherited_keys(data, keys), list(overrides)
    locations = {each.key.removeprefix("data."): each.value for each in overrides if each.key in TRAINING_LOCATION_KEYS}
    remaining = [override for override in overrides if override.key not in TRAINING_LOCATION_KEYS]
    return _drop_eval_splits({**data, **locations}), remaining


def resolve_model_data(data: StoredConfig, overrides: Sequence[Override]) -> tuple[StoredConfig, list[Override]]:
    """Like `resolve_eval_data`, for a model without a run. `data` names the demo data, which is never evaluated on."""
    keys = {override.key for override in overrides}
    if "data" in keys or not keys.isdisjoint(HUB_SPLIT_KEYS):  # a preset, or a dataset with splits of its own
        return data | {"eval_fraction": 0.0}, list(overrides)
    renamed = [replace(each, key="data.test_path") if each.key == TRAINING_PATH else each for each in overrides]
    return _drop_eval_splits(data), renamed


def _redirect_to_test_path(override: Override, data: StoredConfig, run: RunFolder) -> Override:
    """Turns a `data.path` that names new data into `data.test_path`.

    If it holds the run's training data, it only says where that data is now, and is returned unchanged.
    """
    if override.key != TRAINING_PATH or override.value is None:
        return override
    source = to_section("data", {"path": override.value})
    if source.path == data["path"] or source.is_token_stream:
        return override
    recorded = run.read_record()["data"]["sources"]
    training_hashes = {content for each in recorded if each["role"] == "train" for content in each["sha256"]}
    cache = get_cache_root(data["cache_dir"])
    if not is_on_hub(str(source.path)):
        resolved = resolve_files(source, "train", cache)
        if resolved and {cached_file_hash(file, cache) for file in resolved.files} <= training_hashes:
            return override
    return replace(override, key="data.test_path", text=override.text.replace(TRAINING_PATH, "data.test_path", 1))


def _can_be_located(data: StoredConfig) -> bool:
    try:
        resolve_split_sources(to_section("data", data), to_train=False)
    except UserError as error:
        log.info("Only the lm-eval tasks are run, since the run's own data was not found. %s", error)
        return False
    return True


def _drop_eval_splits(data: StoredConfig) -> StoredConfig:
    """Returns the `data` group without validation and test data.

    The training data moves under `sources`, where it keeps its own format keys. Overrides then affect only new files.
    """
    sources = data["sources"] or {"train": {key: data[key] for key in SourceSettings.model_fields}}
    sources = {
        name: source | SourceSettings.defaults(*HELD_OUT_LOCATION_KEYS, "split_by") for name, source in sources.items()
    }
    unsplit = DataSettings.defaults(*LOCATION_KEYS, *SPLITTING_KEYS) | {"eval_fraction": 0.0, "eval_source": {}}
    return {**data, **unsplit, "sources": sources}
