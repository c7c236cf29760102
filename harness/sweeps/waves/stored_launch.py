"""Stores what a launch was asked for, with copies of its config files, for the next wave and for `harness resume`."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from harness.core.errors import UserError
from harness.settings.aggregate import GROUPS
from harness.settings.composition.composer import Composer
from harness.settings.composition.overrides import Interval, Override
from harness.settings.composition.yaml_files import FileConfigSource
from harness.settings.plugins import import_files
from harness.storage.atomic import atomic_write
from harness.storage.cache import hash_file, hash_json
from harness.sweeps.grid import SweepGrid
from harness.sweeps.manifest import SweepManifest
from harness.sweeps.search.sampling import Axes

REQUEST_FILE = "request.json"
PRIMARY_FOLDER = "primary"
MAX_CONFIG_DEPTH = 3
"""How deep below a config folder files are copied."""


@dataclass(frozen=True)
class StoredLaunch:
    """A launch of a sweep."""

    root: str
    working_dir: str
    grids: list[SweepGrid]
    config_name: str
    """The name of the primary config, or the path of its copy within the launch's folder."""
    config_dirs: list[str]
    """The copies of the user's config folders, within the launch's folder."""
    plugins: list[str]
    """The copies of the plug-in files, within the sweep directory."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = TypeAdapter(cls).validate_json((folder / REQUEST_FILE).read_bytes())
        grids = [
            replace(
                grid,
                params=_restore_intervals(grid.params),
                arms={name: _restore_intervals(axes) for name, axes in grid.arms.items()},
            )
            for grid in stored.grids
        ]
        return replace(stored, grids=grids)

    def make_composer(self, folder: Path, root: Path) -> Composer:
        """Imports the plug-ins, and moves to the launch's working folder. `root` is where the sweep is now."""
        try:
            os.chdir(self.working_dir)
        except OSError:
            raise UserError(f"The sweep was launched in {self.working_dir}, which is gone. Launch it again.") from None
        import_files(root / name for name in self.plugins)
        primary = folder / self.config_name
        name = str(primary) if primary.is_file() else self.config_name
        return Composer(name, [folder / each for each in self.config_dirs])


def save_launch(
    manifest: SweepManifest, grids: Sequence[SweepGrid], composer: Composer, plugins: Sequence[str]
) -> Path:
    """Returns a folder that holds the launch. Later edits to the config files then change none of its runs."""
    config_dirs = {f"config-{index}": folder for index, folder in enumerate(composer.config_dirs)}
    files = {
        Path(name, file.relative_to(folder)): file
        for name, folder in config_dirs.items()
        for file in _list_configs(folder)
    }
    config_name = composer.config_name
    if composer.primary_file:
        parent = composer.primary_file.absolute().parent
        files |= {
            PRIMARY_FOLDER / file.relative_to(parent): file for file in _list_primary_configs(composer.primary_file)
        }
        config_name = f"{PRIMARY_FOLDER}/{config_name}"
    relative_plugins = [os.path.relpath(file, manifest.root) for file in plugins]
    stored = StoredLaunch(
        str(manifest.root), str(Path.cwd()), list(grids), config_name, list(config_dirs), relative_plugins
    )
    content = json.dumps(TypeAdapter(StoredLaunch).dump_python(stored, mode="json"), indent=1)
    digest = hash_json(content, {str(name): hash_file(file) for name, file in files.items()})
    target = manifest.launches_dir / digest[:12]
    if not target.exists():
        with atomic_write(target) as temp:
            for name in ("", *config_dirs):
                (temp / name).mkdir(parents=True)
            for relative, file in files.items():
                (temp / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, temp / relative)
            (temp / REQUEST_FILE).write_text(content, encoding="utf-8")
    return target


def _list_primary_configs(primary: Path) -> set[Path]:
    """The primary config may lie in a whole project, so only what was composed is copied, with its groups' choices."""
    folder = primary.absolute().parent
    composed = {file for file in FileConfigSource.loaded if file.is_relative_to(folder) and file.exists()}
    groups = {*(folder / group for group in GROUPS), *(file.parent for file in composed)} - {folder}
    return {primary.absolute(), *composed, *(file for group in groups for file in group.glob("*.yaml"))}


def _list_configs(folder: Path) -> list[Path]:
    """Returns the YAML files that Hydra could compose. Hidden folders and run folders hold none of those."""
    files = [file for depth in range(MAX_CONFIG_DEPTH) for file in folder.glob("[!.]*/" * depth + "*.yaml")]
    return sorted(file for file in files if not file.with_name("run.json").exists())


def _restore_intervals(axes: Axes) -> Axes:
    def restore(override: Override) -> Override:
        is_interval = isinstance(override.value, dict) and override.value.keys() == {"low", "high", "is_log"}
        return replace(override, value=Interval(**override.value)) if is_interval else override

    return {key: list(map(restore, values)) for key, values in axes.items()}
