"""Checks and builds the server sampler that the `sampler` group chooses, if it chooses one."""

from harness.core.errors import UserError
from harness.core.settings.sampler import SamplerSettings, VllmSettings
from harness.execution.executor import Executor
from harness.execution.vllm.process import check_vllm_is_installed
from harness.execution.vllm.sampler import SamplingJob, VllmSampler
from harness.models.policy import Policy


def check_server_can_start(settings: SamplerSettings, meta_model: Policy) -> None:
    """Raises `UserError` before any weights load. It must run on the machine of rank 0."""
    if not isinstance(settings, VllmSettings):
        return
    if meta_model.is_vlm:
        raise UserError("sampler=vllm sends only token ids, and a VLM needs its images. Use sampler=local.")
    if not settings.url:
        check_vllm_is_installed(settings)


def build_server_sampler(settings: SamplerSettings, executor: Executor, job: SamplingJob) -> VllmSampler | None:
    return VllmSampler(settings, executor, job) if isinstance(settings, VllmSettings) else None
