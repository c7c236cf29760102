"""The hash and commit of this package's code, and snapshots of it and of plug-ins for queued jobs."""

import functools
import json
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from harness.core.errors import UserError
from harness.core.settings.base import package_resource
from harness.core.user_code import hash_source
from harness.storage.atomic import atomic_write
from harness.storage.cache import hash_file, hash_json

PACKAGE = Path(__file__).resolve().parents[1]
GIT_STATE_FILE = "git.json"


class GitState(TypedDict):
    """The commit that the package is checked out at, and whether tracked files have uncommitted changes."""

    commit: str
    dirty: bool


@functools.cache
def hash_package_code() -> str:
    """Returns a short hash of the package's source files and chat templates."""
    files = sorted(file for pattern in ("*.py", "*.jinja") for file in PACKAGE.rglob(pattern))
    return hash_json([(file.relative_to(PACKAGE), hash_file(file)) for file in files])[:12]


def read_git_state() -> GitState | None:
    """Returns None for an installed package, since a repository around its environment says nothing about it."""

    def git(*arguments: str) -> str:
        command = ["git", *arguments]
        return subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True, check=True).stdout

    if (stored := PACKAGE / GIT_STATE_FILE).exists():
        state: GitState | None = json.loads(stored.read_text())
        return state
    if not (PACKAGE.parent / ".git").exists():
        return None
    try:
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.CalledProcessError):
        return None


def snapshot_plugins(parent: Path, files: Mapping[str, Path]) -> list[str]:
    """Copies the plug-ins' files, given by their hashes when they were imported, and returns the copies' paths."""
    copies = []
    for content_hash, file in files.items():
        copy = parent / content_hash / file.parent.name / file.name
        if not copy.exists():
            source = file.read_bytes()
            if hash_source(source) != content_hash:
                raise UserError(f"{file} has changed since it was loaded. Launch the sweep again.")
            with atomic_write(copy) as temp:
                temp.write_bytes(source)
        copies.append(str(copy))
    return copies


def get_snapshot_folder(parent: Path) -> Path:
    """Returns where `snapshot_code` puts the package as it is now."""
    return parent / hash_json(hash_package_code(), _hash_configs())[:12]


@functools.cache
def _hash_configs() -> str:
    folder = package_resource("conf")
    return hash_json([(file.relative_to(folder), hash_file(file)) for file in sorted(folder.rglob("*.yaml"))])


def snapshot_code(parent: Path) -> Path:
    """Copies the package as it is now, unless that has been done, and returns the folder to put on PYTHONPATH."""
    folder = get_snapshot_folder(parent)
    if not folder.exists():
        with atomic_write(folder) as temp:
            shutil.copytree(PACKAGE, temp / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
            shutil.copytree(package_resource("conf"), temp / "conf")  # a job that submits the next wave composes
            (temp / PACKAGE.name / GIT_STATE_FILE).write_text(json.dumps(read_git_state()))
    return folder
