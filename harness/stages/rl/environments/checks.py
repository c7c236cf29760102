"""Checks that an environment or tools suit the data and the chat template. They run before any weights load."""

from collections.abc import Sequence
from itertools import islice

from transformers import PreTrainedTokenizerBase

from harness.core.errors import UserError
from harness.data.chat.template import QUESTION, TOOLS, USE_PLAIN, TemplateDropsContentError
from harness.data.completions.parser import CompletionParser
from harness.data.dataset import DatasetSlice
from harness.stages.rl.environments.loading import EnvironmentFactory
from harness.stages.rl.environments.prompts import TurnRenderer
from harness.stages.rl.environments.settings import EnvironmentSpec

CHECKED_ROWS = 64
"""The number of each source's rows that are rendered in advance. Later rows are checked when they are used."""


def check_environment(spec: EnvironmentSpec, parts: Sequence[DatasetSlice], tokenizer: PreTrainedTokenizerBase) -> None:
    """Raises `UserError` if the environment cannot work on these rows."""
    if not spec.is_interactive:
        return
    factory = EnvironmentFactory.load(spec)
    renderer = TurnRenderer(tokenizer)
    rows = [row for part in parts for row in islice(part, CHECKED_ROWS)]
    for row in rows:
        renderer.check_columns_give_prompt(row, spec.key)
    if factory.only_calls_tools and rows:
        try:
            renderer.render(rows[0], [QUESTION], TOOLS)
        except TemplateDropsContentError as error:
            raise UserError(f"{spec.key}: {error}") from None
        if not CompletionParser(tokenizer).template_knows_calls:
            raise UserError(f"{spec.key}: the chat template has no format for tool calls. {USE_PLAIN}.")
