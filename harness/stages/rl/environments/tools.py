"""The environment of `stage.tools`, which also runs a class that was written for TRL's `environment_factory`."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from transformers.utils.chat_template_utils import get_json_schema

from harness.core.environment import ChatMessage, Environment, StepResult, ToolSchemas
from harness.core.errors import UserError, first_line
from harness.stages.rl.environments.threads import EpisodeThread

ToolFunction = Callable[..., object]
MALFORMED_CALL = "Error: a tool call could not be parsed. Write it again in the required format."


class ToolEnvironment:
    """Answers the model's tool calls, until it takes a turn without one.

    `owner` is an instance of a class for TRL, if there is one. Its public methods are tools too.
    """

    def __init__(self, functions: Sequence[ToolFunction], owner: object | None, thread: EpisodeThread) -> None:
        self.owner = owner
        self._thread = thread
        self._tools = [*functions, *_list_tool_methods(owner)]

    def reset(self, row: Mapping[str, object], seed: int) -> object:
        """Returns the messages and the schemas, or an awaitable of them if the owner's `reset` is `async`."""
        observation = self.owner.reset(**row) if self.owner is not None else None  # type: ignore[attr-defined]

        async def open_later() -> object:
            return self._open(row, await observation)  # type: ignore[misc]

        return open_later() if inspect.isawaitable(observation) else self._open(row, observation)

    def _open(self, row: Mapping[str, object], observation: object) -> tuple[list[ChatMessage], ToolSchemas]:
        """As in TRL, the text that the owner's `reset` returns is appended to the prompt's last message."""
        *earlier, last = Environment().reset(row, seed=0)[0]
        if observation is not None:
            last = last | {"content": last["content"] + observation}
        return [*earlier, last], describe_tools(self._tools)

    async def step(self, message: ChatMessage) -> StepResult:
        is_malformed = "malformed_call" in message
        if not message["tool_calls"] and not is_malformed:
            return StepResult(done=True)
        responses = [await self._answer(call) for call in message["tool_calls"]]  # in order, as a tool may have state
        if is_malformed:  # templates take a tool's message only as the result of a call
            responses.append({"role": "user", "content": MALFORMED_CALL})
        return StepResult(responses)

    async def get_reward(self) -> object:
        """Returns the owner's reward for the whole episode, or None if it gives none."""
        return await self._thread.call(self.owner.get_reward) if hasattr(self.owner, "get_reward") else None

    async def _answer(self, call: ChatMessage) -> ChatMessage:
        name = call["function"]["name"]
        tools = {tool.__name__: tool for tool in self._tools}
        if name not in tools:
            content = f"Error: there is no tool {name}. The tools are: {', '.join(tools)}."
        else:
            try:
                content = str(await self._thread.call(partial(tools[name], **call["function"]["arguments"])))
            except Exception as error:
                content = f"Error: {type(error).__name__}: {error}"
        return {"role": "tool", "name": name, "content": content}


def describe_tools(tools: Sequence[ToolFunction]) -> ToolSchemas:
    """Returns the tools' JSON schemas. Raises `UserError` if one lacks type hints or a docstring."""
    for first, second in itertools.pairwise(sorted(tool.__name__ for tool in tools)):
        if first == second:
            raise UserError(f"Two tools are named {first}. Rename one.")
    return [_describe_tool(tool) for tool in tools]


def _describe_tool(tool: ToolFunction) -> ChatMessage:
    try:
        return dict(get_json_schema(tool))
    except Exception as error:
        raise UserError(
            f"The tool {tool.__name__} cannot be described to the model ({first_line(error)}). "
            "Give it type hints, and a docstring with a line for each argument under `Args:`."
        ) from None


def _list_tool_methods(owner: object | None) -> list[ToolFunction]:
    names = (name for name, _ in inspect.getmembers(type(owner), inspect.isfunction))
    return [getattr(owner, name) for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]
