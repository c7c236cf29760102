"""Converting between an environment's messages and the tokens that the sampler is given and returns."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from harness.core.environment import ChatMessage, Environment, ToolSchemas, Turn
from harness.core.errors import UserError
from harness.core.sampler import Sample
from harness.core.types import Example
from harness.data.chat.conversations import ConversationRenderer
from harness.data.completions.parser import Completion, CompletionParser
from harness.data.schemas.records import Conversation
from harness.stages.rl.rewards.reference_answers import get_column, get_tools

NO_LIMIT = 2**31


class TurnRenderer:
    """Parses sampled turns, and renders the prompt of the next turn with the chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._parser = CompletionParser(tokenizer)

    @functools.cached_property
    def _conversations(self) -> ConversationRenderer:
        """It is built on first use, since the default environment renders nothing."""
        return ConversationRenderer(self._tokenizer, NO_LIMIT)

    def parse(self, prompt_ids: np.ndarray, sample: Sample, tools: ToolSchemas) -> Turn:
        ids = (sample.ids[:-1] if sample.finish_reason == "stop" else sample.ids).tolist()
        text = str(self._tokenizer.decode(ids, skip_special_tokens=True))
        parsed = self._parser.parse(prompt_ids.tolist(), ids, tools)
        message: ChatMessage = {
            "role": "assistant",
            "reasoning_content": parsed.reasoning,
            "content": parsed.content,
            "tool_calls": parsed.tool_calls,
        }
        if tools and parsed.has_malformed_call:
            message["malformed_call"] = True
        return Turn(prompt_ids, sample.ids, sample.log_probs, sample.finish_reason, text, message)

    def to_history(self, turn: Turn) -> ChatMessage:
        """Returns a turn as later prompts show it. A template with no place for reasoning gets it as content."""
        parsed = to_completion(turn)
        if parsed.tool_calls or self._parser.template_knows_reasoning:
            return parsed.as_message()
        return {"role": "assistant", "content": turn.text}

    def render(self, row: Example, messages: Sequence[ChatMessage], tools: ToolSchemas) -> np.ndarray:
        """Returns the ids of the messages, followed by the generation prompt."""
        options = get_column(row.fields, "chat_template_kwargs")
        options = dict(options) if isinstance(options, Mapping) else {}
        return self._conversations.prompt_ids(Conversation(list(messages), (), list(tools), template_options=options))

    def keep_sampled_ids(self, rendered: np.ndarray, last_turn: Turn) -> np.ndarray:
        """Returns the next prompt, starting with the very ids of the last turn and its prompt where that is possible.

        Encoding a sampled text again can give other ids. So if the rendered prompt starts with the same text, only what
        follows is taken. Otherwise the template has rewritten the history, and the rendered prompt is used as it is.
        """
        known = np.concatenate([last_turn.prompt_ids, last_turn.ids])
        text = self._decode(known)
        if not self._decode(rendered).startswith(text):
            return rendered
        # The turn ends after its own last token, or, if it was cut off, before the stop token that the template adds.
        after_last_token = np.flatnonzero(rendered == known[-1]) + 1
        before_stop_token = np.flatnonzero(np.isin(rendered, list(self._conversations.stop_ids.values())))
        for end in np.union1d(after_last_token, before_stop_token)[::-1]:
            if self._decode(rendered[:end]) == text:
                return np.concatenate([known, rendered[end:]])
        return rendered

    def check_columns_give_prompt(self, row: Example, key: str) -> None:
        """Raises `UserError` if the row's prompt has a part that an environment cannot see in the row's columns."""
        ids = row.sequences[0].ids
        if (ids < 0).any():
            raise UserError(f"{key} does not support images. Remove it, or set data.ignore_images=true.")
        messages, _ = Environment().reset(row.fields, seed=0)
        if not np.array_equal(self.render(row, messages, get_tools(row.fields)), ids):
            raise UserError(
                f"{key} builds the conversation from a row's `prompt`, `tools` and `chat_template_kwargs`, "
                "but something else shapes these prompts, such as data.system_prompt. "
                "Remove that, and put the system message in the rows, or return it from the environment's `reset`."
            )

    def _decode(self, ids: np.ndarray) -> str:
        return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False))


def to_completion(turn: Turn) -> Completion:
    return Completion(turn.message["content"], turn.message["reasoning_content"], turn.message["tool_calls"])
