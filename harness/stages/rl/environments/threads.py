"""Calls users' functions from an event loop, whether or not they are `async`."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue


class EpisodeThread:
    """The thread on which all the blocking calls of one episode run, so that they overlap with other episodes.

    Objects that belong to one thread, such as an SQLite connection, therefore work. It is a daemon thread, because a
    call that has timed out cannot be stopped, and must not keep the process from ending.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], object], Future[object]] | None] | None = None

    async def call(self, function: Callable[[], object]) -> object:
        """Returns the function's result. An `async` function runs on the event loop."""
        result = function() if inspect.iscoroutinefunction(function) else await self.call_blocking(function)
        return await result if inspect.isawaitable(result) else result

    def release(self) -> None:
        """Lets the thread end after its current call. A later call gets a new thread."""
        if self._calls:
            self._calls.put(None)
            self._calls = None

    def call_blocking(self, function: Callable[[], object]) -> asyncio.Future[object]:
        """Calls the function on the thread. What it returns is not awaited."""
        if self._calls is None:
            self._calls = SimpleQueue()
            threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()
        future: Future[object] = Future()
        self._calls.put((function, future))
        return asyncio.wrap_future(future)


def _serve(calls: SimpleQueue[tuple[Callable[[], object], Future[object]] | None]) -> None:
    for function, future in iter(calls.get, None):
        if not future.set_running_or_notify_cancel():
            continue
        try:
            future.set_result(function())
        except (StopIteration, SystemExit, KeyboardInterrupt) as error:  # an event loop cannot pass these on
            future.set_exception(RuntimeError(f"it raised {error!r}"))
        except Exception as error:
            future.set_exception(error)
