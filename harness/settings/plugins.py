"""Finds and imports users' plug-ins: files in a config folder, and the `tuneharness` entry points."""

import functools
import sys
import traceback
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from harness.core.errors import UserError, first_line
from harness.core.settings.base import RegisteredSettings
from harness.core.settings.registry import get_choices, unregister
from harness.core.user_code import MODULE_PREFIX, hash_source, load_module
from harness.settings.aggregate import GROUPS, Settings
from harness.settings.import_scanner import acts_on_import
from harness.stages.preference.loss_registry import LOSS_KEY, LOSSES

ENTRY_POINTS = "tuneharness"
NOT_PLUGIN_MODULES = frozenset({"harness", "pydantic", *sys.stdlib_module_names})

Part = tuple[str, str]
"""A key and a value of it that something has registered, such as `("method", "lora")`."""
EVERY_RUN = ("", "")
"""Stands for the parts of a file that registers none, but changes something when it is imported."""

_imported: dict[str, Path] = {}
"""The files imported so far, by the hash of their content."""
_registered_by: dict[str, set[Part]] = {}
"""What each of those files registered."""


def list_plugin_files(config_dir: Path) -> list[Path]:
    """Returns the Python files in the groups' folders. Scripts elsewhere in the folder are not to be imported."""
    return [file.absolute() for group in GROUPS for file in sorted((config_dir / group).glob("[!.]*.py"))]


def import_files(files: Iterable[Path]) -> None:
    """Imports each plug-in file once. An error in one becomes a `UserError` that names the file and the line."""
    for file in files:
        try:
            _import(file)
        except UserError as error:
            raise UserError(f"{file}: {error}") from None
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
            place = f"{file}, line {lines[-1]}" if lines else file
            raise UserError(f"{place}: {type(error).__name__}: {first_line(error)}") from None


def _import(file: Path) -> None:
    content = hash_source(file.read_bytes())
    if content in _imported:
        return
    _forget(file)
    sys.modules.pop(MODULE_PREFIX + content, None)
    before = _registered_parts()
    try:
        content = load_module(file)[1]
    except BaseException:
        _unregister(_registered_parts() - before)
        raise
    _imported[content] = file
    _registered_by[content] = _registered_parts() - before
    if not _registered_by[content] and acts_on_import(file):
        _registered_by[content] = {EVERY_RUN}


def _forget(file: Path) -> None:
    """Removes what an earlier version of the file registered. A notebook may launch again after an edit."""
    for content in [content for content, imported in _imported.items() if imported == file]:
        del _imported[content]
        _unregister(_registered_by.pop(content) - {EVERY_RUN})


def _registered_parts() -> set[Part]:
    return {(group, name) for group in GROUPS for name in get_choices(group)} | {(LOSS_KEY, name) for name in LOSSES}


def _unregister(parts: Iterable[Part]) -> None:
    for key, name in parts:
        if key == LOSS_KEY:
            del LOSSES[name]
        else:
            unregister(key, name)


def imported_files() -> dict[str, Path]:
    return dict(_imported)


@functools.cache
def _entry_points() -> metadata.EntryPoints:
    return metadata.entry_points(group=ENTRY_POINTS)


@functools.cache
def import_entry_points() -> list[Path]:
    """Imports the installed plug-ins, and returns the `conf` folders that lie beside their modules."""
    folders = []
    for entry_point in _entry_points():
        try:
            entry_point.load()
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(f"The plug-in {entry_point.name} does not load ({cause}). Fix or uninstall it.") from None
        folders.append(Path(str(sys.modules[entry_point.module].__file__)).with_name("conf"))
    return [folder for folder in folders if folder.is_dir()]


def chosen_parts(settings: Settings) -> list[Part]:
    """Returns the registered parts that the settings choose."""
    sections = [section for section in settings.sections().values() if isinstance(section, RegisteredSettings)]
    return [part for section in sections for part in section.chosen_parts()]


def used_modules(settings: Settings) -> set[str]:
    """Returns the names of the modules that define the chosen parts, their base classes and their implementations."""
    definitions: list[object] = []
    for key, name in chosen_parts(settings):
        part = LOSSES[name] if key == LOSS_KEY else get_choices(key)[name]
        definitions += [part, getattr(part, "implementation", None)]
    classes = [base for definition in definitions for base in getattr(definition, "__mro__", [definition])]
    modules = {each.partition(":")[0] if isinstance(each, str) else getattr(each, "__module__", "") for each in classes}
    return {module for module in modules if module and module.partition(".")[0] not in NOT_PLUGIN_MODULES}


def used_plugin_files(settings: Settings) -> dict[str, Path]:
    """Returns the files from config folders that the run uses, by the hash of their content."""
    if not _imported:
        return {}
    parts = {*chosen_parts(settings), EVERY_RUN}
    modules = used_modules(settings)
    return {
        content: file
        for content, file in _imported.items()
        if _registered_by[content] & parts or MODULE_PREFIX + content in modules
    }


def versions(settings: Settings) -> dict[str, str]:
    """Returns the version of each plug-in that the run uses: a file's hash, or a package's version."""
    files = {f"{file.parent.name}/{file.name}": content for content, file in used_plugin_files(settings).items()}
    used = {module.partition(".")[0] for module in used_modules(settings)}
    packages = (point.dist for point in _entry_points() if point.dist and point.module.partition(".")[0] in used)
    return files | {package.name: package.version for package in packages}
