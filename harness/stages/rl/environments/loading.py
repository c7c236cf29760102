"""Loads the user's environment and tools, and makes an environment of them for each episode."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, cast

from harness.core.environment import Environment
from harness.core.errors import UserError
from harness.core.user_code import load_named
from harness.stages.rl.environments.settings import EnvironmentSpec
from harness.stages.rl.environments.threads import EpisodeThread
from harness.stages.rl.environments.tools import ToolEnvironment, ToolFunction, describe_tools


@dataclass(frozen=True)
class EnvironmentFactory:
    """The code that an `EnvironmentSpec` names."""

    spec: EnvironmentSpec
    create_instance: Callable[[], object] | None
    """The user's class, or a function that returns an instance of one."""
    tools: list[ToolFunction]

    @classmethod
    def load(cls, spec: EnvironmentSpec) -> Self:
        """Raises `UserError` for what can be seen to be wrong without running an episode."""
        tools = [load_named(f"{spec.group}.tools", name) for name in spec.tools]
        describe_tools(tools)
        factory = cls(spec, load_named(spec.key, spec.name) if spec.name else None, tools)
        if inspect.isclass(factory.create_instance):
            factory._check_class(factory.create_instance)
        return factory

    @property
    def only_calls_tools(self) -> bool:
        """Whether it is known that the model can interact with the environment only through tool calls."""
        owner = self.create_instance
        return bool(self.tools) or (inspect.isclass(owner) and not _takes_messages(owner))

    def create(self, thread: EpisodeThread) -> Environment | ToolEnvironment:
        if self.create_instance is None:
            return ToolEnvironment(self.tools, None, thread) if self.tools else Environment()
        instance = self.create_instance()
        self._check_class(type(instance))
        if _takes_messages(type(instance)):
            return cast(Environment, instance)
        return ToolEnvironment(self.tools, instance, thread)

    def _check_class(self, owner: type) -> None:
        spec = self.spec
        if not callable(getattr(owner, "reset", None)):
            raise UserError(f"{spec.key}: {spec.name} has no `reset` and `step`. Name a subclass of Environment.")
        if self.tools and _takes_messages(owner):
            raise UserError(f"{spec.key} answers the model's tool calls itself. Remove {spec.group}.tools.")


def _takes_messages(owner: type) -> bool:
    """Tells our interface from TRL's, whose `reset` takes a row's columns as keywords, and whose `step` is a tool."""
    if issubclass(owner, Environment):
        return True
    parameters = inspect.signature(owner.reset).parameters  # type: ignore[attr-defined]
    takes_columns = "prompt" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return hasattr(owner, "step") and not takes_columns
