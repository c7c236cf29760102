"""Makes a run's failures clear: a failure on any rank is recorded by rank 0, and running out of memory is explained."""

import logging
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
from torch import distributed

from harness.core.errors import HarnessError, RunError, describe_error
from harness.distributed.context import DistContext

log = logging.getLogger(__name__)

FAILURE_KEY = "failure"
RECORDED_KEY = "recorded"
POLL_SECONDS = 0.25
RECORDING_TIMEOUT = timedelta(seconds=60)


@contextmanager
def propagate_rank_errors(ranks: DistContext, record: Callable[[BaseException], None]) -> Iterator[None]:
    """Has rank 0 record another rank's failure and exit.

    Rank 0 polls the store on a thread, since under NCCL it would wait in a collective until it was killed.
    """
    if ranks.world_size == 1:
        yield
    elif ranks.is_main:
        done = threading.Event()
        poller = threading.Thread(target=_poll_for_failure, args=(ranks.store.clone(), done, record), daemon=True)
        poller.start()
        try:
            yield
        finally:
            done.set()
            poller.join()
    else:
        try:
            yield
        except Exception as error:
            if not (isinstance(error, HarnessError) and error.on_all_ranks):
                _report_to_main(ranks, error)
            raise


def _report_to_main(ranks: DistContext, error: Exception) -> None:
    """Sends the error to rank 0 and waits until it is recorded: once this process exits, SLURM kills the others."""
    cause = describe_error(error, ranks.rank)
    with suppress(distributed.DistError):  # rank 0 has already exited
        ranks.store.compare_set(FAILURE_KEY, "", "\n".join([cause, *traceback.format_exception(error)]))
        ranks.store.wait([RECORDED_KEY], RECORDING_TIMEOUT)


def _poll_for_failure(store: distributed.Store, done: threading.Event, record: Callable[[BaseException], None]) -> None:
    while not done.wait(POLL_SECONDS):
        if store.check([FAILURE_KEY]):
            cause, _, trace = store.get(FAILURE_KEY).decode().partition("\n")
            try:
                log.debug(trace)
                log.error("%s", cause)
                record(RunError(cause))
                store.set(RECORDED_KEY, "")
            finally:
                os._exit(RunError.exit_status)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Turns running out of device memory into an error that names the keys to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The device ran out of memory. Lower train.micro_batch_tokens or data.max_length, set "
            "train.gradient_checkpointing=true or train.offload_activations=true, shard the model with engine=fsdp, "
            "or split long rows with engine.context_parallel."
        ) from error
