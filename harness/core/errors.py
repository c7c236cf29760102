"""The ways a command ends early. The command line prints each without a traceback."""

import difflib
import signal
from collections.abc import Iterable

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


class HarnessError(Exception):
    """An expected reason to end a command. Its message is written for the user."""

    exit_status = 1
    on_all_ranks = False
    """Whether every rank raises it at the same point, so that only one needs to report it."""


class UserError(HarnessError):
    """A mistake in settings or data. The message names the key or the row, and the fix."""

    exit_status = 2


class CannotPlanError(UserError):
    """The memory of a run cannot be estimated without its weights."""


class RunError(HarnessError):
    """Valid input that could not be carried out: a full disk, a diverged loss."""


class DivergedError(RunError):
    """The loss or a metric is no longer finite."""

    on_all_ranks = True


class Pruned(HarnessError):
    """A hyperparameter search pruned the run. That is not a failure."""

    exit_status = 0
    on_all_ranks = True


class Interrupted(HarnessError):
    """A signal stopped the run."""

    on_all_ranks = True

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


def did_you_mean(word: str, options: Iterable[str], min_similarity: float = 0.6) -> str:
    """Returns a sentence that suggests the nearest option, with a leading space. It is empty if none is near."""
    by_lower_case = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=min_similarity)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def not_one_of(key: str, value: object, options: Iterable[str]) -> str:
    """Returns the message for a value that is not among the options."""
    options = sorted(options)
    return f"{key}: there is no '{value}'.{did_you_mean(str(value), options)} Choices: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message. Libraries write paragraphs, and state the cause there."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe_error(error: BaseException, rank: int = 0) -> str:
    """Returns one line that says what went wrong, and on which rank if that matters."""
    cause = first_line(error) if isinstance(error, HarnessError) else f"{type(error).__name__}: {first_line(error)}"
    return f"Rank {rank} failed: {cause}" if rank and not getattr(error, "on_all_ranks", False) else cause
