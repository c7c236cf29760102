"""The settings of the `cluster` group."""

import math
import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from harness.core.settings.base import RegisteredSettings, as_list
from harness.core.settings.registry import register

# SLURM may send its signal up to a minute early, and a job needs time to start before it trains.
SIGNAL_SLACK_SECONDS = 60
MIN_WORKING_SECONDS = 120
# The options that the launcher sets itself, each with what a user should set instead, if anything.
RESERVED_SBATCH_OPTIONS = {
    "array": "", "job-name": "", "output": "", "error": "", "open-mode": "", "no-requeue": "cluster.max_requeues",
    "signal": "cluster.signal_seconds", "time": "cluster.timeout_min", "nodes": "cluster.nodes",
    "ntasks": "engine.processes", "ntasks-per-node": "engine.processes", "gpus-per-node": "cluster.gpus_per_node",
    # These would hide the job from us.
    "parsable": "", "quiet": "", "wrap": "", "test-only": "--dry-run", "wait": "cluster.wait",
    "clusters": "the variable SLURM_CLUSTERS",
}  # fmt: skip


def _check_one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be one line of text")  # a second line would be a command in the job's script
    return text


def _normalize_option_name(name: str) -> str:
    name = name.removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise ValueError("should be the long name of an option, such as mail-type")
    return name


SingleLine = Annotated[str, AfterValidator(_check_one_line)]
SlurmOptions = dict[Annotated[str, AfterValidator(_normalize_option_name)], bool | int | SingleLine]


class ClusterSettings(RegisteredSettings):
    """The settings that local and SLURM launches share."""

    group_name = "cluster"

    max_parallel: PositiveInt | None = None
    """The maximum number of a sweep's runs that train at the same time. Null is no limit, except on this machine's CPU,
    where it is 1.
    """

    @property
    def has_gpus(self) -> bool:
        """Whether the settings ask for GPUs."""
        return False

    @property
    def waits_for_jobs(self) -> bool:
        """Whether the command that launches the runs returns only when they have ended."""
        return True

    def count_runs_on_gpu(self) -> int:
        """Returns how many runs may use one GPU at the same time."""
        return 1

    def count_gpus_per_node(self) -> int:
        """Returns the number of GPUs that the settings ask for on each node."""
        return 0

    def rank_count(self, processes: int | None) -> int:
        """Returns the number of processes in a run, given `engine.processes`."""
        return processes or 1


@register("local")
class LocalSettings(ClusterSettings):
    """The settings for runs on this machine."""

    runs_per_gpu: PositiveInt = 1
    """The number of a sweep's runs that train on one GPU at the same time, each in an equal part of its memory."""

    def count_runs_on_gpu(self) -> int:
        return self.runs_per_gpu


@register("slurm")
class SlurmSettings(ClusterSettings):
    """The settings for runs that are submitted to SLURM."""

    nodes: PositiveInt = 1
    """The number of nodes for each run."""
    gpus_per_node: NonNegativeInt = 1
    """The number of GPUs on each node, with one task for each. 0 runs one CPU task on each node."""
    gpu_type: SingleLine | None = None
    """The GPU type as the cluster names it, such as `h100`."""
    cpus_per_task: PositiveInt | None = None
    """The number of CPU cores for each task. Null uses the cluster's default."""
    mem_gb: PositiveFloat | None = None
    """The CPU memory of each node, in GiB. Null uses the cluster's default."""
    partition: SingleLine | None = None
    """The SLURM partition to submit to. Null uses the cluster's default."""
    account: SingleLine | None = None
    """The SLURM account that the jobs are charged to."""
    qos: SingleLine | None = None
    """The SLURM quality of service (QOS) of the jobs."""
    constraint: SingleLine | None = None
    """The features that the nodes must have, as sbatch's `--constraint` takes them."""
    timeout_min: PositiveInt = 240
    """The time limit of a job, in minutes. A run that needs longer saves a checkpoint and is requeued."""
    signal_seconds: PositiveInt = 120
    """The number of seconds before the time limit at which a run gets the signal to save a checkpoint."""
    max_requeues: NonNegativeInt = 20
    """The number of times that a run may requeue itself. Pre-emptions do not count."""
    max_array_size: PositiveInt | None = None
    """The maximum number of runs in one job array. Null asks SLURM for its limit."""
    setup: Annotated[list[str], BeforeValidator(as_list)] = []
    """The shell lines that a job runs before it trains, such as `module load cuda`."""
    sbatch: SlurmOptions = {}
    """Further options of sbatch, by their long names. The value true stands for a flag without a value."""
    srun: SlurmOptions = {}
    """Further options of srun, such as those that start a container."""
    python: SingleLine | None = None
    """The Python interpreter on the nodes. Null uses the one that submits the jobs."""
    wait: bool = False
    """Whether the command returns only when the jobs have ended."""

    @property
    def has_gpus(self) -> bool:
        """Some clusters accept a request for GPUs only as `gres`, under `sbatch`."""
        return bool(self.gpus_per_node) or any(
            "gpu" in f"{key}={value}" for key, value in self.sbatch.items() if key.startswith(("gres", "gpus"))
        )

    @property
    def waits_for_jobs(self) -> bool:
        return self.wait

    def count_gpus_per_node(self) -> int:
        return self.gpus_per_node

    def tasks_per_node(self, processes: int | None) -> int:
        return processes or self.gpus_per_node or 1

    def rank_count(self, processes: int | None) -> int:
        return self.nodes * self.tasks_per_node(processes)

    @model_validator(mode="after")
    def _check_request(self) -> Self:
        min_seconds = self.signal_seconds + SIGNAL_SLACK_SECONDS + MIN_WORKING_SECONDS
        if 60 * self.timeout_min < min_seconds:
            raise ValueError(
                f"cluster.timeout_min={self.timeout_min} leaves no time to train before the warning to save. "
                f"Raise it to {math.ceil(min_seconds / 60)}, or lower cluster.signal_seconds"
            )
        if self.gpu_type and not self.gpus_per_node:
            raise ValueError("cluster.gpu_type is set, but cluster.gpus_per_node is 0. Keep one")
        reserved = next((option for option in self.sbatch if option in RESERVED_SBATCH_OPTIONS), None)
        if reserved:
            alternative = RESERVED_SBATCH_OPTIONS[reserved]
            fix = f"Use {alternative}" if alternative else "Remove it"
            raise ValueError(f"cluster.sbatch.{reserved} is for the launcher to decide. {fix}")
        return self
