"""The vLLM server that a run starts for itself. It listens on loopback only, since no key guards its weight routes."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import UserError
from harness.core.settings.sampler import VllmSettings
from harness.distributed.ports import reserve_port

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that `--max-lora-rank` takes."""
SHARED_GPU_FRACTION = 0.3
RANK_VARIABLE = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+|PYTHONPATH")
"""The variables that describe the training processes, which would mislead the server's own."""
LOG_TAIL_BYTES = 2**16


@dataclass(frozen=True)
class ServerOptions:
    """What the server must be able to do for this policy."""

    dtype: str
    max_length: int
    lora_rank: int | None
    trust_remote_code: bool
    gpus: Sequence[str]
    """The ids of the GPUs that it may use."""


def find_python(settings: VllmSettings) -> str:
    """Returns the interpreter that runs vLLM. A link is not followed, or a virtual environment would be lost."""
    found = shutil.which(Path(settings.python).expanduser()) if settings.python else sys.executable
    if not found:
        raise UserError(f"sampler.python={settings.python} is not a program. Name the Python of vLLM's environment.")
    return str(Path(found).absolute())


def check_vllm_is_installed(settings: VllmSettings) -> None:
    python = find_python(settings)
    script = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    if subprocess.run([python, "-c", script], env=_get_inherited_variables(), capture_output=True).returncode:
        raise UserError(
            f"sampler=vllm: {python} has no vLLM. Install it in an environment of its own, as it pins its torch, and "
            "set sampler.python to that environment's Python. Or set sampler.url."
        )


class ServerProcess:
    """Starts and stops the server. A supervisor ends it even if this process is killed."""

    def __init__(self, settings: VllmSettings, options: ServerOptions, folder: Path, log_file: Path) -> None:
        self.api_key = secrets.token_hex()
        self.url = ""
        self._settings = settings
        self._options = options
        self._folder = folder
        self._log_file = log_file
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._reservation = ExitStack()

    @property
    def is_running(self) -> bool:
        return self._supervisor is not None and self._supervisor.poll() is None

    def start(self, model: Path) -> None:
        self.stop()
        port = self._reservation.enter_context(reserve_port())
        self.url = f"http://127.0.0.1:{port}"
        supervisor = [sys.executable, "-I", str(Path(__file__).with_name("supervisor.py")), str(os.getpid())]
        with self._log_file.open("ab") as log_file:
            self._supervisor = subprocess.Popen(
                [*supervisor, str(self._folder), *self._build_command(model, port)],
                env=self._build_variables(),
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    def stop(self) -> None:
        if self._supervisor:
            with suppress(BrokenPipeError):
                self._supervisor.communicate(b"stop")
            self._supervisor = None
        self._reservation.close()

    def describe_end(self) -> str:
        """Returns the first error near the end of the log. Later ones only say that the engine has failed."""
        with self._log_file.open("rb") as file:
            file.seek(max(0, self._log_file.stat().st_size - LOG_TAIL_BYTES))
            tail = file.read().decode(errors="replace").strip()
        error = re.search(r"\b\w*(?:Error|error): .*", tail)
        cause = error[0] if error else tail.rpartition("\n")[2]
        is_kept = not self._log_file.is_relative_to(self._folder)
        return cause[:500] + (f" (its log is {self._log_file})" if is_kept else "")

    def _build_command(self, model: Path, port: int) -> list[str]:
        """Of two equal arguments the later holds, so the user's follow those that they may change."""
        options = self._options
        arguments = ["--dtype", options.dtype, "--max-model-len", str(options.max_length)]
        arguments += ["--generation-config", "vllm", "--tensor-parallel-size", str(max(1, len(options.gpus)))]
        if options.gpus and not self._settings.gpus:
            arguments += ["--gpu-memory-utilization", str(SHARED_GPU_FRACTION)]
        if options.lora_rank:
            rank = min(rank for rank in LORA_RANKS if rank >= options.lora_rank)
            arguments += ["--enable-lora", "--max-lora-rank", str(rank)]
        if options.trust_remote_code:
            arguments.append("--trust-remote-code")
        fixed = ["--logprobs-mode", "processed_logprobs", "--served-model-name", "policy"]
        fixed += ["--host", "127.0.0.1", "--port", str(port)]
        serve = [find_python(self._settings), "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        return [*serve, *arguments, *self._settings.args, *fixed]

    def _build_variables(self) -> dict[str, str]:
        defaults = {"VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        programs = Path(find_python(self._settings)).parent  # vLLM compiles kernels with the tools beside it
        fixed = {
            "PATH": os.pathsep.join([str(programs), os.environ.get("PATH", os.defpath)]),
            "CUDA_VISIBLE_DEVICES": ",".join(self._options.gpus),
            "VLLM_API_KEY": self.api_key,
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        }
        return defaults | _get_inherited_variables() | fixed


def _get_inherited_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not RANK_VARIABLE.fullmatch(name)}
