"""Records a forward pass as a CUDA graph, which the GPU then replays with one launch in place of hundreds."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.core.errors import first_line

log = logging.getLogger(__name__)

Pass = Callable[[], Tensor]
"""Reads its inputs from tensors that stay in place, and gives the same result if it runs again."""
GRAPH_DEVICES = ("cuda",)
REPLAY_TOLERANCE = 0.02  # relative; a replay runs the same kernels, but some add in an order that varies


@dataclass
class GraphRecorder:
    """Records the passes of one model. After one has failed, it records no more."""

    is_enabled: bool

    def record(self, run: Pass) -> Pass:
        """Returns a function that replays the pass, or the pass itself. A replay overwrites its previous result."""
        if not self.is_enabled:
            return run
        try:
            expected = run()  # whatever is compiled, checked or cached at first use must not be recorded
            replay = record_cuda_graph(run)
            error = float((replay() - expected).norm() / expected.norm())
            if error <= REPLAY_TOLERANCE:
                return replay
            reason = f"its results are {error:.2g} off"
        except RuntimeError as failure:  # which includes running out of memory, since a graph has its own
            reason = first_line(failure)[:100]
        self.is_enabled = False
        log.info("Sampling launches each kernel separately, as a CUDA graph cannot be used: %s", reason)
        return run


def record_cuda_graph(run: Pass) -> Pass:
    stream = _get_recording_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    try:
        # A pass that waits for the device cannot be recorded. Found out while recording, that spoils later kernels.
        with torch.cuda.stream(stream), _refusing_waits():
            run()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, may go on using the device.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@functools.cache
def _get_recording_stream(device: int) -> torch.cuda.Stream:
    """Returns the same stream each time, since cuBLAS keeps a workspace for every one."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
