"""Rendering with a chat template, and finding where in its text the assistant speaks."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from harness.data.messages import UNTRAINED, Message
from harness.data.references import IMAGE_MARK
from harness.data.rows import BadRowError
from harness.errors import UserError, first_line

log = logging.getLogger(__name__)

Tools = Sequence[dict[str, Any]]
MARK = "\U000f0000reply\U000f0001"  # private-use characters, which no data holds
USE_PLAIN = "Use model.chat_template=plain, or a Jinja file of your own"
# Some templates print the date. Today's would make every day's tokens different.
PINNED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%Y', '2024') | replace('%m', '07') | replace('%d', '26')"
    " | replace('%b', 'Jul') | replace('%B', 'July') }}{% endmacro %}"
)


class ChatTemplate:
    """The tokenizer's own template. It needs no generation markers, and may rewrite earlier turns."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = _end_token_patterns(tokenizer)
        question, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}
        # Those of some models that see take every turn as a list of parts, and nothing else.
        self._needs_parts = MARK not in trial(tokenizer, MARK) and MARK in trial(tokenizer, _parts(MARK))
        try:
            before, found, after = self.render([question, reply]).partition(MARK)
            opened = self.render([question], open_reply=True)
            # Some templates have no generation prompt, and a few of those need none.
            self._marks_replies = opened != self.render([question]) or not before.removeprefix(opened).strip()
        except BadRowError as error:
            raise UserError(f"model.chat_template: given one question and its answer, {error}.") from None
        if not found:
            raise UserError(f"model.chat_template: the template leaves out the assistant's reply. {USE_PLAIN}.")
        end = self._end_token_in(after)
        self._terminator = end and end[0]
        self._closing, self._trailer = (after[: end.end()], after[end.end() :]) if end else (after, "")
        if not end:
            log.warning("The chat template ends replies with no end token, so the model will not learn to stop.")
        if not before.startswith(opened):
            extra = opened[_common_length(opened, before) :]
            log.warning("The chat template opens a reply with %r when sampling, but not when training.", extra)

    def render(self, messages: Sequence[Message], tools: Tools = (), *, open_reply: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(map(self._as_given_to_template, messages)),
                tools=list(tools) or None,
                add_generation_prompt=open_reply,
                tokenize=False,
                chat_template=PINNED_DATE + self._tokenizer.get_chat_template(tools=list(tools) or None),
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRowError(None, f"the chat template refuses it ({first_line(error)}). {USE_PLAIN}") from None
        return text

    def _as_given_to_template(self, message: Message) -> Message:
        content = message["content"]
        return message | {"content": _parts(content)} if self._needs_parts or IMAGE_MARK in content else message

    def without_terminators(self, messages: Sequence[Message]) -> list[Message]:
        """The template ends each reply. One that brings its own end token would have two."""
        endings = tuple(filter(None, (self._terminator, self._tokenizer.eos_token)))

        def strip(content: str) -> str:
            while ending := next(filter(content.rstrip().endswith, endings), None):
                content = content.rstrip().removesuffix(ending)
            return content

        return [m | {"content": strip(m["content"])} if m["role"] == "assistant" else m for m in messages]

    def reply_spans(self, messages: list[Message], tools: Tools, text: str, first: int) -> Iterator[tuple[int, int]]:
        """Where in `text` each assistant turn from `first` on stands, through its end token."""
        for index in range(first, len(messages)):
            if messages[index]["role"] != "assistant" or UNTRAINED in messages[index]:
                continue
            opened = self.render(messages[:index], tools, open_reply=True) if index else None
            closed = text if index == len(messages) - 1 else self.render(messages[: index + 1], tools)
            closed = closed.removesuffix(self._trailer)
            start = len(opened) if opened is not None and text.startswith(opened) else None
            if start is not None and text.startswith(closed) and self._marks_replies:
                yield start, len(closed)
            else:
                yield self._span_by_replacing(messages, tools, text, index, start)

    def dropped_content(self, messages: list[Message], tools: Tools, text: str) -> str | None:
        """What the template leaves out of `text`: whatever makes no difference when it is taken away."""

        def replacing(role: str) -> list[Message]:
            return [m | {"content": MARK} if m["role"] == role else m for m in messages]

        no_calls = [{key: value for key, value in m.items() if key != "tool_calls"} for m in messages]
        alterations = {
            "tool definitions": (messages, []),
            "tool calls": (no_calls, tools),
            "tool results": (replacing("tool"), tools),
            "system message": (replacing("system"), tools),
        }
        for content, altered in alterations.items():
            if altered != (messages, tools) and self._renders_as(text, *altered):
                return content
        return None

    def _renders_as(self, text: str, messages: list[Message], tools: Tools) -> bool:
        try:
            return self.render(messages, tools) == text
        except BadRowError:
            return False

    def _span_by_replacing(
        self, messages: list[Message], tools: Tools, text: str, index: int, start: int | None
    ) -> tuple[int, int]:
        """For a turn that reads differently once others follow: see what changes when it is replaced."""
        marked = [*messages[:index], {"role": "assistant", "content": MARK}, *messages[index + 1 :]]
        before, found, after = self.render(marked, tools).partition(MARK)
        if not found:
            raise BadRowError(None, f"the chat template leaves out an assistant turn. {USE_PLAIN}")
        # An earlier turn may end with another token than the last one does.
        token = self._end_token_in(after)
        rest = (
            after[token.end() :] if token and not after[: token.start()].strip() else after.removeprefix(self._closing)
        )
        end = len(text) - _common_length(rest[::-1], text[::-1])
        if messages[index + 1 : index + 2] and messages[index + 1]["role"] == "tool":
            # Some templates fold a tool's result into the turn that called it.
            other_result = [*messages[: index + 1], messages[index + 1] | {"content": MARK}, *messages[index + 2 :]]
            end = min(end, _common_length(self.render(other_result, tools), text))
        return (_common_length(before, text) if start is None or not self._marks_replies else start), end

    def _end_token_in(self, text: str) -> re.Match[str] | None:
        return next(filter(None, (pattern.search(text) for pattern in self._end_tokens)), None)


def adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])


def trial(tokenizer: Any, content: Any) -> str:
    """What the template makes of one question. Empty if it fails."""
    try:
        return str(tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False))
    except (jinja2.TemplateError, TypeError, ValueError, LookupError):
        return ""


def _parts(content: str) -> list[dict[str, str]]:
    pieces = list(filter(None, re.split(f"({IMAGE_MARK})", content))) or [""]
    return [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]


def _end_token_patterns(tokenizer: Any) -> list[re.Pattern[str]]:
    """Special tokens; failing those, any that were added to the vocabulary."""
    added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
    longest_first = sorted(added, key=lambda token: -len(token.content))
    tiers = ([token for token in longest_first if token.special], longest_first)
    return [re.compile("|".join(re.escape(token.content) for token in tier)) for tier in tiers if tier]


def _common_length(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071
