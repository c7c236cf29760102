"""The arguments of the commands that start from a run's stored config: `eval`, `repeat` and `resume`."""

import argparse
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.cli.parser import CommandParser
from harness.core.errors import UserError
from harness.data.settings import INHERITED_KEYS, PROMPT_KEYS
from harness.models.io.resolver import ModelResolver
from harness.models.io.results.recorded_paths import RecordedPaths
from harness.settings.composition.composer import Composer
from harness.settings.composition.overrides import Override
from harness.storage.cache import get_cache_root
from harness.storage.run_folder import RunFolder

StoredConfig = dict[str, Any]
"""A run's parsed `config.yaml`, or one group of it."""

LOCAL_CONFIG = {"cluster": {"name": "local"}, "logger": {"name": "none"}, "run": {}}
"""Replaces these groups of a stored config, since the commands run on this machine and log nothing to W&B."""


class RunArgsParser(CommandParser):
    """A parser for a run folder followed by overrides of its config."""

    def read(self, arguments: Sequence[str], run_help: str) -> tuple[argparse.Namespace, Composer, list[Override]]:
        """Parses the arguments. Returns them, a composer that has loaded the plug-ins, and the overrides."""
        self.add_argument("run", type=Path, metavar="RUN", help=run_help)
        self.add_argument("overrides", nargs="*", help="KEY=VALUE, applied on top of the run's stored config")
        self.add_loading_arguments()
        options = self.parse_intermixed_args(arguments)
        composer = Composer(config_dirs=options.config_dir)
        return options, composer, composer.parse_single(options.overrides)


def load_run_config(run: RunFolder, options: argparse.Namespace) -> StoredConfig:
    """Returns a run's config for use on this machine, with its paths changed to where the files are now."""
    return load_stored_config(run, options) | LOCAL_CONFIG


def load_stored_config(run: RunFolder, options: argparse.Namespace) -> StoredConfig:
    """Like `load_run_config`, but with the run's own cluster and logger."""
    config = run.read_config()
    if config["model"].get("trust_remote_code") and not options.trust_remote_code:
        raise UserError(
            f"{run.path} was trained with model.trust_remote_code. To run that code, add --trust-remote-code."
        )
    if not os.path.isdir(config["data"]["cache_dir"] or ""):  # noqa: PTH112 (Path("") would be a directory)
        config["data"]["cache_dir"] = None
    cache = get_cache_root(config["data"]["cache_dir"])
    bases = ModelResolver("--base", "--base", options.trust_remote_code, cache).with_bases(options.base).bases
    links = RecordedPaths.from_run(run, run.read_record(), config)
    return links.updated(config, cache, [base.folder.absolute() for base in bases])


def reset_inherited_keys(data: StoredConfig, keys: Collection[str]) -> StoredConfig:
    """Returns the `data` group with the overridden `keys` removed from its sources, which then inherit them again.

    A stored source has every key filled in, so it would otherwise ignore an override such as `data.max_examples`.
    """
    overridden = {key.split(".")[1] for key in keys if key.startswith("data.")} & INHERITED_KEYS
    sources = {name: _drop_keys(source, overridden) for name, source in data["sources"].items()}
    eval_source = _drop_keys(data.get("eval_source", {}), overridden.intersection(PROMPT_KEYS))
    return {**data, "sources": sources, "eval_source": eval_source}


def _drop_keys(values: Mapping[str, object], keys: Collection[str]) -> dict[str, object]:
    return {key: value for key, value in values.items() if key not in keys}
