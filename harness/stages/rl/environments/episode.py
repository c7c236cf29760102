"""One episode: it calls its environment, checks what that returns, and renders the model's next prompt."""

import asyncio
import copy
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from harness.core.environment import ChatMessage, Environment, StepResult, ToolSchemas, Trajectory, Turn
from harness.core.errors import RunError, UserError, first_line
from harness.core.sampler import Sample, SampleRequest, SamplingParams, SamplingSpec, Seed
from harness.core.types import Example
from harness.data.messages.image_marks import IMAGE_MARK
from harness.data.messages.keys import IgnoredKeys
from harness.data.messages.tool_calls import to_tools
from harness.data.schemas.turns import to_messages
from harness.stages.rl.environments.loading import EnvironmentFactory
from harness.stages.rl.environments.prompts import TurnRenderer
from harness.stages.rl.environments.threads import EpisodeThread
from harness.stages.rl.environments.tools import ToolEnvironment
from harness.stages.rl.rewards.reference_answers import get_tools

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EpisodeContext:
    """What the episodes of one batch share."""

    factory: EnvironmentFactory
    renderer: TurnRenderer
    sampling: SamplingSpec
    params: SamplingParams
    step: int
    slots: asyncio.Semaphore
    """It limits how many environments run at once."""
    resetting: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Blocking `reset` methods run in order and one at a time, since many seed or read a global random generator."""


class _EpisodeFailedError(Exception):
    """The environment raised an exception or ran out of time. That ends its episode, and not the run."""


class Episode:
    """The state of one trajectory while it is collected."""

    def __init__(self, context: EpisodeContext, row: Example, group: int, group_seed: Seed, place: int) -> None:
        """`place` is its index in its group."""
        self.row = row
        self.group = group
        self.environment: Environment | ToolEnvironment | None = None
        self.failure: str | None = None
        self._context = context
        self._spec = context.factory.spec
        self._group_seed = group_seed
        self._place = place
        self._thread = EpisodeThread()
        self._seconds_used = 0.0
        self._prompt_ids = row.sequences[0].ids
        self._max_length = len(self._prompt_ids) + context.sampling.added_tokens
        self._tools: ToolSchemas = ()
        self._opening: list[ChatMessage] = []
        self._messages: list[ChatMessage] = []
        self._turns: list[Turn] = []
        self._rewards: list[float] = []
        self._metrics: dict[str, float] = {}
        self._is_done = False

    @property
    def is_active(self) -> bool:
        """Whether the model has another turn."""
        is_within_limits = len(self._turns) < self._spec.max_turns and len(self._prompt_ids) < self._max_length
        return is_within_limits and not self._is_done and not self.failure

    def get_request(self) -> SampleRequest:
        """Returns the request for the next turn. In each turn, a group's episodes take random numbers in order."""
        sampling = self._context.sampling
        number = len(self._turns) * sampling.completions_per_prompt + self._place
        seed = self._group_seed.advance(number * sampling.max_new_tokens)
        max_new_tokens = min(sampling.max_new_tokens, self._max_length - len(self._prompt_ids))
        return SampleRequest(self._prompt_ids, max_new_tokens, self._context.params, seed)

    async def start(self) -> None:
        if not self._spec.is_interactive:  # the data has already tokenized the prompt
            self._tools = get_tools(self.row.fields)
            return
        with self._handle_errors("reset"):
            self._open(await self._reset())
        if not self.failure and not self.is_active:
            limit = self._context.sampling.added_tokens
            raise UserError(
                f"The environment's opening messages and tools add {len(self._prompt_ids) - self._max_length + limit:,}"
                f" tokens to a prompt, which leaves none of {self._spec.group}.max_trajectory_tokens={limit} to "
                "sample. Raise it."
            )

    async def respond(self, sample: Sample) -> None:
        """Records a turn of the model, and shows it to the environment."""
        renderer = self._context.renderer
        turn = renderer.parse(self._prompt_ids, sample, self._tools)
        self._turns.append(turn)
        self._messages.append(renderer.to_history(turn))
        if self.environment is None:
            self._is_done = True
            return
        with self._handle_errors("step"):
            step = partial(self.environment.step, copy.deepcopy(turn.message))
            self._advance(turn, await self._run(partial(self._thread.call, step)))
        if isinstance(self.environment, ToolEnvironment) and not self.is_active and not self.failure:
            with self._handle_errors("get_reward"):
                self._add_reward(await self._run(self.environment.get_reward))

    async def close(self) -> None:
        """Closes the environment. The trajectory is complete by then, so an error only gives a warning."""
        environment, self.environment = self.environment, None
        self._seconds_used = 0.0
        try:
            if close := getattr(environment, "close", None):
                await self._run(partial(self._thread.call, close))
        except _EpisodeFailedError as error:
            log.warning("%s", self._describe_failure("close", str(error)))
        self._thread.release()

    def to_trajectory(self) -> Trajectory:
        reward = sum(self._rewards) if self._rewards else math.nan
        trajectory = Trajectory(self.row, self.group, tuple(self._turns), not self._is_done, reward, self._metrics)
        return replace(trajectory, opening=self._opening, messages=self._messages)

    async def _reset(self) -> object:
        columns = copy.deepcopy(dict(self.row.fields))

        def create_and_reset() -> object:
            self.environment = self._context.factory.create(self._thread)
            return self.environment.reset(columns, self._group_seed.to_int())

        async with self._context.resetting:
            result = await self._run(partial(self._thread.call_blocking, create_and_reset))
        return await self._run(lambda: result) if isinstance(result, Awaitable) else result

    async def _run(self, call: Callable[[], Awaitable[object]]) -> object:
        """Awaits a call of the user's code, within what is left of the episode's time."""
        limit = self._spec.max_seconds
        async with self._context.slots:
            started = time.monotonic()
            try:
                async with asyncio.timeout(limit and limit - self._seconds_used) as timeout:
                    return await call()
            except UserError:
                raise
            except Exception as error:
                if timeout.expired():
                    self._thread.release()  # it is still busy, so `close` needs another
                    raise _EpisodeFailedError(f"it took more than {self._spec.group}.max_seconds={limit:g}") from None
                log.debug("An environment failed.", exc_info=True)
                raise _EpisodeFailedError(_describe_cause(error)) from error
            finally:
                self._seconds_used += time.monotonic() - started

    def _open(self, result: object) -> None:
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError("it must return the messages and the tools, as in `return messages, []`")
        messages, tools = result
        columns = self.row.fields
        self._tools = get_tools(columns) if tools is None else to_tools(list(tools), "tools")
        if result == Environment().reset(columns, seed=0):
            self._opening = list(messages)
        else:
            self._opening = _normalize_messages(messages)
            self._prompt_ids = self._context.renderer.render(self.row, self._opening, self._tools)

    def _advance(self, turn: Turn, result: object) -> None:
        if not isinstance(result, tuple):
            raise TypeError(f"it must return a StepResult, not {type(result).__name__}")
        result = StepResult(*result)
        self._add_reward(result.reward)
        self._metrics |= {name: _to_finite(f"the metric {name}", value) for name, value in result.metrics.items()}
        self._is_done = result.done
        if result.done:
            return
        if not result.messages:
            raise ValueError("it must return messages, or done=True")
        renderer = self._context.renderer
        try:
            self._messages += _normalize_messages(result.messages)
            rendered = renderer.render(self.row, [*self._opening, *self._messages], self._tools)
        except Exception as error:  # what the model wrote can cause this, so it must not end the run
            raise _EpisodeFailedError(f"the conversation cannot be rendered ({_describe_cause(error)})") from error
        self._prompt_ids = renderer.keep_sampled_ids(rendered, turn)

    def _add_reward(self, reward: object) -> None:
        if reward is not None:
            self._rewards.append(_to_finite("the reward", reward))  # type: ignore[arg-type]

    @contextmanager
    def _handle_errors(self, method: str) -> Iterator[None]:
        """A result that breaks the interface is a mistake in the code, and fails the run."""
        try:
            yield
        except _EpisodeFailedError as error:
            self.failure = self._describe_failure(method, str(error))
        except (UserError, RunError):
            raise
        except Exception as error:
            raise RunError(self._describe_failure(method, _describe_cause(error))) from error

    def _describe_failure(self, method: str, cause: str) -> str:
        name = self._spec.name
        subject = f"The environment's {name.rpartition(':')[2]}.{method}" if name else "A tool call"
        return f"{subject} failed at step {self._context.step}: {cause}"


def _describe_cause(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _normalize_messages(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Reads an environment's messages as those of a data file are read."""
    normalized = to_messages(list(messages), "messages", IgnoredKeys())
    if any(IMAGE_MARK in message["content"] for message in normalized):
        raise ValueError("its messages hold an image, which is not supported")
    return normalized


def _to_finite(name: str, value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{name} is not finite")
    return float(value)
