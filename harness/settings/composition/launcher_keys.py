"""Turns the keys of Hydra's submitit launcher into those of the `cluster` group."""

import re
import shlex
from collections.abc import Mapping

from harness.core.errors import UserError, did_you_mean, not_one_of
from harness.core.settings.base import ConfigValues

PREFIX = "hydra.launcher"
CLUSTERS = {"submitit_slurm": "slurm", "submitit_local": "local", "basic": "local"}
RENAMED = {
    **{key: key for key in ("timeout_min", "partition", "account", "qos", "constraint", "nodes", "setup")},
    **{key: key for key in ("gpus_per_node", "cpus_per_task", "mem_gb", "python")},
    "signal_delay_s": "signal_seconds",
    "max_num_timeout": "max_requeues",
    "array_parallelism": "max_parallel",
}
SBATCH_OPTIONS = ("comment", "exclude", "gres", "cpus_per_gpu", "mem_per_gpu", "mem_per_cpu")
WITHOUT_EFFECT = ("name", "submitit_folder", "stderr_to_stdout")
"""A sweep names its jobs, and keeps their logs, itself."""
OTHER_KEYS = ("additional_parameters", "srun_args", "tasks_per_node", "gpus_per_task")


def is_launcher_key(key: str) -> bool:
    return key == PREFIX or key.startswith(f"{PREFIX}.")


def to_cluster_values(hydra_keys: Mapping[str, object]) -> ConfigValues:
    """Returns the `cluster` keys that the launcher's stand for. It is empty if no launcher is chosen."""
    given = {key.removeprefix(f"{PREFIX}."): value for key, value in hydra_keys.items() if is_launcher_key(key)}
    from_files = given.pop("_target_", None)
    launcher = given.pop(PREFIX, from_files)
    given = {key: value for key, value in given.items() if value is not None}
    if launcher is not None and launcher not in CLUSTERS:
        raise UserError(not_one_of("hydra/launcher", launcher, CLUSTERS))
    if CLUSTERS.get(str(launcher)) == "slurm":
        return _to_slurm_values(given)
    if unused := given.keys() - {*WITHOUT_EFFECT}:
        raise UserError(f"{PREFIX}.{min(unused)} needs hydra/launcher=submitit_slurm. Add that, or use cluster=slurm.")
    return {"name": "local"} if launcher else {}


def _to_slurm_values(given: ConfigValues) -> ConfigValues:
    values: ConfigValues = {"name": "slurm", "sbatch": {}}
    for key, value in given.items():
        name, _, option = key.partition(".")
        if key in RENAMED:
            values[RENAMED[key]] = value
        elif key == "gres" and (gpus := re.fullmatch(r"gpu(?::([^:,]+))?:(\d+)", str(value))):
            values |= {"gpu_type": gpus[1], "gpus_per_node": int(gpus[2])}
        elif key in SBATCH_OPTIONS or (name == "additional_parameters" and option):
            values["sbatch"][option or key] = value
        elif key == "srun_args":
            values["srun"] = _parse_options(value)
        elif key not in (*WITHOUT_EFFECT, *OTHER_KEYS):
            hint = did_you_mean(key, [*RENAMED, *SBATCH_OPTIONS, *OTHER_KEYS])
            raise UserError(f"The submitit launcher has no key {PREFIX}.{key}.{hint}")
    return values | _count_gpus(given, values.get("gpus_per_node"))


def _count_gpus(given: ConfigValues, per_node: object) -> ConfigValues:
    """A job has one task for each GPU, so a single task stands for all of them, as under torchrun."""
    tasks = given.get("tasks_per_node", 1)
    if isinstance(per_task := given.get("gpus_per_task"), int) and isinstance(tasks, int):
        return {"gpus_per_node": per_task * tasks}
    if tasks not in (1, per_node):
        raise UserError(
            f"{PREFIX}.tasks_per_node={tasks}: a job has a task for each GPU. Set gpus_per_node, or engine.processes."
        )
    return {}


def _parse_options(arguments: object) -> dict[str, object]:
    text = " ".join(map(str, arguments)) if isinstance(arguments, list) else str(arguments)
    options: dict[str, object] = {}
    for word in shlex.split(text):
        name, has_value, value = word.partition("=")
        if not name.startswith("--"):
            raise UserError(f"{PREFIX}.srun_args: write each option as --NAME or --NAME=VALUE, and not '{word}'.")
        options[name] = value if has_value else True
    return options
