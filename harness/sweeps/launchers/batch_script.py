"""The batch script of a job array: what it asks SLURM for, how it starts the tasks, and how it requeues itself."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.distributed.settings import SlurmSettings
from harness.storage.cache import hash_json
from harness.sweeps.launchers.slurm_task import REQUEUE_FILE_VARIABLE
from harness.sweeps.manifest import SweepManifest

# These say where the models and the data were downloaded to at submission. A job cannot download them again.
CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HARNESS_CACHE", "XDG_CACHE_HOME")
# SLURM_JOB_ID of an array's last job stands for the whole array.
JOB_ID_EXPRESSION = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"


def get_job_name(manifest: SweepManifest) -> str:
    """Returns the name that identifies all of a sweep's jobs. Job ids cannot do that, since SLURM reuses them."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', manifest.root.name)[:40]}-{hash_json(manifest.root)[:6]}"


@dataclass(frozen=True)
class BatchScript:
    """The batch script for runs that request the same resources."""

    manifest: SweepManifest
    cluster: SlurmSettings
    processes: int | None
    code: Path
    """The folder with the snapshot of the harness."""
    wave_request: Path | None = None
    """For a sweep that has waves, the folder from which each job that ends works out the next."""

    def text(self, array_size: int) -> str:
        """Returns the script that submitit writes for an array of this size, before any dependency is added."""
        from submitit.slurm.slurm import _make_sbatch_string

        command = f"{self.python_command()} -u -m submitit.core._submit {shlex.quote(str(self.manifest.jobs_dir))}"
        map_count = array_size if array_size > 1 else None
        return _make_sbatch_string(command, self.manifest.jobs_dir, map_count=map_count, **self.parameters(array_size))

    def parameters(self, array_size: int) -> dict[str, Any]:
        """Returns the parameters for submitit, which quotes each value and leaves out those that are None."""
        cluster = self.cluster
        gpus = ":".join(filter(None, [cluster.gpu_type, str(cluster.gpus_per_node)])) if cluster.gpus_per_node else None
        return {
            "job_name": get_job_name(self.manifest),
            "nodes": cluster.nodes,
            "ntasks_per_node": cluster.tasks_per_node(self.processes),
            "gpus_per_node": gpus,  # by node, not by task, or NCCL could not reach the node's other GPUs
            "cpus_per_task": cluster.cpus_per_task,
            "mem": f"{round(cluster.mem_gb * 1024)}M" if cluster.mem_gb else None,
            "partition": cluster.partition,
            "account": cluster.account,
            "qos": cluster.qos,
            "constraint": cluster.constraint,
            "time": cluster.timeout_min,
            "signal_delay_s": cluster.signal_seconds,
            "array_parallelism": cluster.max_parallel or array_size,
            "wckey": None,
            "stderr_to_stdout": True,
            "setup": [*_render_environment(), *cluster.setup, _render_requeue_file(self.manifest.jobs_dir)],
            "teardown": [
                "status=$?",
                *self._render_next_wave(),
                *_render_requeue(self.manifest.jobs_dir, cluster.max_requeues),
            ],
            "additional_parameters": self.sbatch_options(),
            "srun_args": self._get_srun_arguments(),
        }

    def _render_next_wave(self) -> list[str]:
        """Returns the line that submits the runs which this one's result calls for, unless it is to be requeued."""
        if not self.wave_request:
            return []
        command = f"{self.python_command()} -m harness.sweeps.waves.next_wave {shlex.quote(str(self.wave_request))}"
        return [f'[ -e "${REQUEUE_FILE_VARIABLE}" ] || {command}']

    def sbatch_options(self) -> dict[str, object]:
        """Returns the options for which submitit has no parameter."""
        return {"requeue": True, **_drop_disabled(self.cluster.sbatch)}

    def _get_srun_arguments(self) -> list[str]:
        # Since SLURM 22.05, srun does not inherit the CPUs of each task from sbatch.
        options = {"kill-on-bad-exit": 1, "cpus-per-task": self.cluster.cpus_per_task or False, **self.cluster.srun}
        return [f"--{key}" if value is True else f"--{key}={value}" for key, value in _drop_disabled(options).items()]

    def python_command(self) -> str:
        """Returns the shell command that starts Python in each task.

        The variables that a task needs are on its command line, because `srun --export` may hide the environment.
        """
        variables = [
            f'PYTHONPATH={shlex.quote(str(self.code))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            *(f'${{{name}:+"{name}=${name}"}}' for name in _get_cache_variables()),
            "HF_HUB_OFFLINE=1",  # a node with no network would only wait for the Hub
            "SUBMITIT_EXECUTOR=slurm",
            f'{REQUEUE_FILE_VARIABLE}="${REQUEUE_FILE_VARIABLE}"',
        ]
        # -P keeps a checkout in the working folder off the path.
        return f"/usr/bin/env {' '.join(variables)} {shlex.quote(self.cluster.python or sys.executable)} -P"


def _drop_disabled(options: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in options.items() if value is not False}


def _get_cache_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in CACHE_VARIABLES if os.environ.get(name)}


def _render_environment() -> list[str]:
    """Returns the lines that make a job work under `sbatch --export=NONE`.

    srun inherits that option through SLURM_EXPORT_ENV, and would hide from the tasks what `cluster.setup` exports.
    """
    caches = [f"export {name}={shlex.quote(value)}" for name, value in _get_cache_variables().items()]
    return ["export SLURM_EXPORT_ENV=ALL", *caches]


def _render_requeue_file(folder: Path) -> str:
    """Returns the line that names the file by which this attempt of the job can ask for a requeue."""
    name = '"$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}".requeue'
    return f"{REQUEUE_FILE_VARIABLE}={shlex.quote(str(folder))}/{name}"


def _render_requeue(folder: Path, max_requeues: int) -> list[str]:
    """Returns the lines that requeue the job, if its first task has asked for that.

    The script does it, not a task: a container has no `scontrol`, and a cancelled script never gets this far.
    It counts its requeues in a file, because SLURM_RESTART_COUNT includes pre-emptions and failed nodes. A pre-emption
    with a grace time also ends here, and is known by the job's PreemptTime.
    """
    return [
        f'[ -e "${REQUEUE_FILE_VARIABLE}" ] || exit $status',
        f'job="{JOB_ID_EXPRESSION}"',
        "if ! SLURM_TIME_FORMAT=standard scontrol show job \"$job\" | grep -q ' PreemptTime=[0-9]'; then",
        f'  stops={shlex.quote(str(folder))}/"$job".stops',
        '  echo "${SLURM_RESTART_COUNT:-0}" >> "$stops"',
        f'  [ "$(wc -l < "$stops")" -le {max_requeues} ] || exit $status',
        "fi",
        'for attempt in 1 2 3 4 5; do scontrol requeue "$job" && break; sleep 10; done',
        "exit $status",
    ]
