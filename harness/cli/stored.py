"""The arguments of the commands that start from a run's stored config."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harness.cli.parser import Parser
from harness.config.compose import Composer
from harness.config.overrides import Override
from harness.config.settings import Settings
from harness.errors import UserError
from harness.storage.run_folder import RunFolder

# A stored config says where the run was made. These commands work here, and send nothing to W&B.
HERE = {"cluster": {"name": "local"}, "logger": {"name": "none"}, "run": {}}


class StoredParser(Parser):
    def read(self, arguments: Sequence[str], run_help: str) -> tuple[argparse.Namespace, Composer, list[Override]]:
        self.add_argument("run", type=Path, metavar="RUN", help=run_help)
        self.add_argument("overrides", nargs="*", help="KEY=VALUE, on top of the run's own config")
        self.add_argument(
            "-cd", "--config-dir", type=Path, action="append", default=[], metavar="DIR", help="the run's plug-ins"
        )
        self.add_argument("--trust-remote-code", action="store_true", help="run the Python files of its base model")
        options = self.parse_intermixed_args(arguments)
        composer = Composer(config_dirs=options.config_dir)
        return options, composer, composer.parse_single(options.overrides)


def stored_settings(run: RunFolder, composer: Composer, overrides: Sequence[Override], is_trusted: bool) -> Settings:
    config = run.read_config() | HERE
    if config["model"].get("trust_remote_code") and not is_trusted:
        raise UserError(
            f"{run.path} was trained with model.trust_remote_code. To run that code, add --trust-remote-code."
        )
    if any(override.key in ("data.eval_path", "data.eval_split") for override in overrides):
        config["data"] = config["data"] | {"eval_fraction": 0.0}
    return composer.changed(config, overrides)
