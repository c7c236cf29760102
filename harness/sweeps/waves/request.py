"""Stores what a launch was asked for, with copies of its config files, so that a job can submit the next wave."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from harness.settings.composition.composer import Composer
from harness.settings.composition.overrides import Interval, Override
from harness.storage.atomic import atomic_write
from harness.storage.cache import hash_file, hash_json
from harness.sweeps.grid import SweepGrid
from harness.sweeps.manifest import SweepManifest
from harness.sweeps.search.sampling import Axes

REQUEST_FILE = "request.json"
PRIMARY_FOLDER = "primary"
MAX_CONFIG_DEPTH = 3
"""How deep below a config folder files are copied. The folder of a primary config may be a whole project."""


@dataclass(frozen=True)
class WaveRequest:
    """A launch of a sweep that has waves."""

    root: str
    working_dir: str
    grid: SweepGrid
    config_name: str
    """The name of the primary config, or the path of its copy within the request's folder."""
    config_dirs: list[str]
    """The copies of the user's config folders, within the request's folder."""
    plugins: list[str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        request = TypeAdapter(cls).validate_json((folder / REQUEST_FILE).read_bytes())
        grid = request.grid
        arms = {name: _restore_intervals(axes) for name, axes in grid.arms.items()}
        return replace(request, grid=replace(grid, params=_restore_intervals(grid.params), arms=arms))

    def make_composer(self, folder: Path) -> Composer:
        primary = folder / self.config_name
        name = str(primary) if primary.is_file() else self.config_name
        return Composer(name, [folder / each for each in self.config_dirs])


def save_request(manifest: SweepManifest, grid: SweepGrid, composer: Composer, plugins: Sequence[str]) -> Path:
    """Returns a folder that holds the request. Later edits to the config files then change none of its runs."""
    folders = {f"config-{index}": folder for index, folder in enumerate(composer.config_dirs)}
    config_dirs = list(folders)
    config_name = composer.config_name
    if composer.primary_file:
        folders[PRIMARY_FOLDER] = composer.primary_file.parent
        config_name = f"{PRIMARY_FOLDER}/{config_name}"
    files = {
        Path(name) / file.relative_to(folder): file
        for name, folder in folders.items()
        for file in _list_configs(folder)
    }
    request = WaveRequest(str(manifest.root), str(Path.cwd()), grid, config_name, config_dirs, list(plugins))
    content = json.dumps(TypeAdapter(WaveRequest).dump_python(request, mode="json"), indent=1)
    target = (
        manifest.state_dir
        / "waves"
        / hash_json(content, {str(name): hash_file(file) for name, file in files.items()})[:12]
    )
    if not target.exists():
        with atomic_write(target) as temp:
            for name in folders:
                (temp / name).mkdir(parents=True)
            for relative, file in files.items():
                (temp / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, temp / relative)
            temp.mkdir(exist_ok=True)
            (temp / REQUEST_FILE).write_text(content, encoding="utf-8")
    return target


def _list_configs(folder: Path) -> list[Path]:
    """Returns the YAML files that Hydra could compose. Hidden folders and run folders hold none of those."""
    files = [file for depth in range(MAX_CONFIG_DEPTH) for file in folder.glob("[!.]*/" * depth + "*.yaml")]
    return sorted(file for file in files if not file.with_name("run.json").exists())


def _restore_intervals(axes: Axes) -> Axes:
    def restore(override: Override) -> Override:
        is_interval = isinstance(override.value, dict) and override.value.keys() == {"low", "high", "is_log"}
        return replace(override, value=Interval(**override.value)) if is_interval else override

    return {key: list(map(restore, values)) for key, values in axes.items()}
