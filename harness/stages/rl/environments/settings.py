"""The keys that name an environment and limit its episodes. The groups `stage` and `eval` both have them."""

from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, PositiveFloat, PositiveInt, model_validator

from harness.core.settings.base import BaseSettings, split_at_commas
from harness.core.user_code import get_ref_file, to_absolute_ref

LIMIT_KEYS = ("max_turns", "max_trajectory_tokens", "max_seconds", "max_concurrency")
HASH_EXEMPT_KEYS = frozenset({"max_seconds", "max_concurrency"})


def to_code_ref(name: str, kind: str) -> str:
    """Returns the absolute reference to a user's class or function. `kind` says which, for the error message."""
    reference = to_absolute_ref(name)
    if ":" not in reference or (name.endswith(".py") and ":" not in name):
        raise ValueError(f"must name a {kind}, as in FILE.py:{kind.upper()}")
    return reference


ClassRef = Annotated[str, AfterValidator(lambda name: to_code_ref(name, "class"))]
FunctionRef = Annotated[str, AfterValidator(lambda name: to_code_ref(name, "function"))]


class EnvironmentSpec(NamedTuple):
    """The environment that trajectories come from. The defaults describe a single turn without one."""

    name: str | None = None
    """`FILE.py:CLASS` or `MODULE:CLASS`."""
    max_turns: int = 1
    tools: tuple[str, ...] = ()
    max_tokens: int | None = None
    max_seconds: float | None = None
    max_concurrency: int = 64
    group: str = "stage"
    """The group whose keys these are, for messages."""

    @property
    def is_interactive(self) -> bool:
        """Whether any code of the user's responds to the model."""
        return bool(self.name or self.tools)

    @property
    def key(self) -> str:
        return f"{self.group}.{'environment' if self.name else 'tools'}"


SINGLE_TURN = EnvironmentSpec()


class EnvironmentSettings(BaseSettings):
    """The keys of an environment. A subclass also has `max_new_tokens`."""

    group_name: ClassVar[str]

    environment: ClassRef | None = None
    """The environment that responds to the model, as `FILE.py:CLASS` or `MODULE:CLASS`."""
    tools: Annotated[list[FunctionRef], BeforeValidator(split_at_commas)] = []
    """The functions that the model may call until it answers, each as `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    max_turns: PositiveInt = 8
    """The maximum number of assistant turns in an episode with an environment or tools."""
    max_trajectory_tokens: PositiveInt = 1024
    """The maximum number of tokens that the model and the environment together may add to a prompt."""
    max_seconds: PositiveFloat | None = 600.0
    """The number of seconds that the environment or the tools may take in one episode. Null is no limit."""
    max_concurrency: PositiveInt = 64
    """The number of episodes whose environments or tools may run at the same time."""

    @model_validator(mode="after")
    def _check_environment_keys(self) -> Self:
        group = self.group_name
        if not self.environment and not self.tools:
            if unused := self.changed_keys(*LIMIT_KEYS):
                raise ValueError(f"{group}.{unused[0]} applies to {group}.environment or {group}.tools. Remove it")
        elif self.get_value("max_new_tokens") > self.max_trajectory_tokens:
            raise ValueError(
                f"{group}.max_new_tokens={self.get_value('max_new_tokens')} is more than all turns together may use. "
                f"Raise {group}.max_trajectory_tokens, which is {self.max_trajectory_tokens}"
            )
        return self

    def environment_spec(self) -> EnvironmentSpec:
        if not self.environment and not self.tools:
            return SINGLE_TURN
        limits = (self.max_trajectory_tokens, self.max_seconds, self.max_concurrency)
        return EnvironmentSpec(self.environment, self.max_turns, tuple(self.tools), *limits, self.group_name)

    def named_code(self) -> list[str]:
        return [*super().named_code(), *filter(None, [self.environment]), *self.tools]

    def code_files(self) -> dict[Path, str]:
        named = [(self.environment or "", "environment"), *((tool, "tools") for tool in self.tools)]
        files = {file: f"{self.group_name}.{key}" for name, key in named if (file := get_ref_file(name))}
        return super().code_files() | files
