"""Builds a manifest for a folder of runs that no sweep created, so that it can be reported on like a sweep."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from harness.core.errors import UserError
from harness.settings.aggregate import is_hash_exempt
from harness.settings.former_defaults import with_former_defaults
from harness.settings.validation import to_settings
from harness.storage.cache import hash_json
from harness.storage.run_folder import JsonObject, RunFolder, get_aux_model_names
from harness.sweeps.manifest import ManifestEntry, SweepManifest
from harness.sweeps.states import get_recorded_code


def open_folder(root: Path) -> SweepManifest:
    """Returns the manifest of a sweep directory, or an unsaved one for a folder of runs or a single run."""
    manifest = SweepManifest(root.resolve())
    if manifest.file.exists():
        return SweepManifest.open(root)
    folders = [manifest.root] if RunFolder(root).holds_run() else sorted(manifest.root.glob("*/"))
    runs = [run for run in map(RunFolder, folders) if run.holds_run()]
    if not runs:
        raise UserError(f"{root} holds no sweep and no run. Name a sweep directory, or a folder of runs.")
    described = [_describe_run(run, str(run.path.relative_to(manifest.root))) for run in runs]
    entries = [entry for _, entry in sorted(described, key=lambda pair: pair[0])]
    _separate_code_versions(entries)
    _separate_repetitions(entries)
    manifest.members = {entry.name: entry for entry in entries}
    return manifest


def _describe_run(run: RunFolder, name: str) -> tuple[str, ManifestEntry]:
    """Returns the time at which a run started, and its entry."""
    try:
        config = _add_later_keys(run.read_config())
        record = run.read_record()
    except UserError:  # the report shows the run as failed
        return "", ManifestEntry(name, [], name, {}, [0], cell_name=name)
    values = {key: value for key, value in _flatten(config) if key != "seed" and not is_hash_exempt(key)}
    inputs = [(record.get(key) or {}).get("fingerprint") for key in ("data", "model", *get_aux_model_names(record))]
    cell = hash_json(values, inputs)[:16]
    code = {file: [version] for file, version in get_recorded_code(record).items()}
    entry = ManifestEntry(name, [], cell, values, [config.get("seed", 0)], cell_name=cell[:8], code=code)
    return record.get("started", ""), entry


def _add_later_keys(config: JsonObject) -> JsonObject:
    """Fills in the keys that were added after a run, so that it groups with the same run from a later release."""
    try:
        return with_former_defaults(to_settings(config, to_run=False)).to_dict()
    except UserError:  # a report does not load the run's plug-ins
        return config


def _separate_code_versions(entries: Sequence[ManifestEntry]) -> None:
    """Gives each version of the user's code a seed group of its own, with a column that shows the version."""
    distinct = {(file, versions[0]) for entry in entries for file, versions in (entry.code or {}).items()}
    counts = Counter(file for file, _ in distinct)
    for entry in entries:
        if differing := {file: versions[0] for file, versions in (entry.code or {}).items() if counts[file] > 1}:
            entry.values.update(differing)
            entry.cell = hash_json(entry.cell, differing)[:16]
            entry.cell_name = entry.cell[:8]


def _separate_repetitions(entries: Sequence[ManifestEntry]) -> None:
    """Moves a run with the settings and the seed of an earlier one to its own group, since it is not another seed."""
    seen: set[tuple[str, int]] = set()
    for entry in entries:
        if (entry.cell, entry.seeds[0]) in seen:
            entry.cell = hash_json(entry.cell, entry.name)
            entry.cell_name += f" again, in {entry.name}"
        seen.add((entry.cell, entry.seeds[0]))


def _flatten(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yields the dotted keys of a config. As on the command line, `method.name` is written `method`."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif key == "name" and prefix != "model.":
            yield prefix[:-1], value
        else:
            yield f"{prefix}{key}", value
