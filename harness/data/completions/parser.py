"""The parser that metrics, rewards and `harness chat` share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from harness.data.chat.reasoning import split_inline_block
from harness.data.chat.template import ChatTemplate
from harness.data.completions.calls import Tools, find_notation
from harness.data.completions.markup import UNFINISHED_TAG
from harness.data.completions.probes import TemplateProbes
from harness.data.completions.reasoning import THINK, find_channels, find_markers
from harness.data.messages.values import Message

PROMPT_TAIL_TOKENS = 32
"""Enough to hold a reasoning marker, even if each of its characters is a token."""


@dataclass(frozen=True)
class Completion:
    """The parts of what a model wrote. Reasoning that never closes leaves no content."""

    content: str
    reasoning: str = ""
    tool_calls: list[Message] = field(default_factory=list)
    has_malformed_call: bool = field(default=False, compare=False)
    """Whether a tool call was begun that cannot be parsed. Its text is then in the content."""

    def as_message(self) -> Message:
        """Returns the assistant message that a chat template takes, with only the parts that are there."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content, **{key: part for key, part in optional.items() if part}}


class CompletionParser:
    """Parses completions by the markers of one tokenizer's chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        probes = TemplateProbes(ChatTemplate(tokenizer))
        self._tokenizer = tokenizer
        markers = find_markers(probes)
        self.template_knows_reasoning = markers is not None
        self._markers = markers or THINK
        self._channels = find_channels(probes)
        self._calls = find_notation(probes, self._markers, self._channels)
        self.template_knows_calls = self._calls is not None
        added = tokenizer.added_tokens_decoder
        self._special_tokens = {id_: token.content for id_, token in added.items() if token.special}

    def parse(
        self, prompt_ids: Sequence[int], ids: Sequence[int], tools: Tools = (), *, is_partial: bool = False
    ) -> Completion:
        """Parses the tokens that follow a prompt. The caller has removed their stop token.

        `is_partial` says that more tokens will come. Text that they could turn into a marker is then held back.
        """
        prompt_tail = self._decode([id_ for id_ in prompt_ids[-PROMPT_TAIL_TOKENS:] if id_ >= 0])  # not the images
        text = self._decode(ids)
        if is_partial:
            text = UNFINISHED_TAG.sub("", text.rstrip("\ufffd"))
        completion = self._parse(self._with_opened_block(prompt_tail, text), tools, is_partial=is_partial)
        # Markers may be special tokens, so those can be removed only now.
        for token in sorted(self._special_tokens[id_] for id_ in self._special_tokens.keys() & set(ids)):
            content = completion.content.replace(token, "")
            completion = replace(completion, content=content, reasoning=completion.reasoning.replace(token, ""))
        return completion

    def parse_text(self, text: str, tools: Tools = ()) -> Completion:
        """Parses a completion that a dataset holds as text, such as a reference answer."""
        return self._parse(text, tools, is_partial=False)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _with_opened_block(self, prompt_tail: str, text: str) -> str:
        """Returns the text, preceded by the reasoning markers that the prompt has written for it."""
        for markers in (self._markers, THINK):
            if prompt_tail.rstrip().endswith(markers.opening):
                return markers.opening + text.lstrip().removeprefix(markers.opening)
            if prompt_tail.rstrip().endswith(markers.closing) and not text.lstrip().startswith(markers.opening):
                return markers.opening + markers.closing + text
        return text

    def _parse(self, text: str, tools: Tools, *, is_partial: bool) -> Completion:
        messages = text.split(self._channels.header) if self._channels else [text]
        parts = [self._parse_message(message, tools, is_partial=is_partial) for message in messages]
        return Completion(
            content="\n".join(part.content for part in parts if part.content),
            reasoning="\n".join(part.reasoning for part in parts if part.reasoning),
            tool_calls=[call for part in parts for call in part.tool_calls],
            has_malformed_call=any(part.has_malformed_call for part in parts),
        )

    def _parse_message(self, text: str, tools: Tools, *, is_partial: bool) -> Completion:
        """Parses one message of a completion. Only templates with channels have several."""
        if is_partial and self._is_undecided(text):
            return Completion("")
        reasoning, rest = self._markers.split(text)
        if self._channels and reasoning is not None:
            return Completion("", reasoning)
        is_malformed = False
        if self._channels:
            calls = self._split_calls(rest, tools)[1]
            if calls:
                return Completion("", tool_calls=calls)
            is_malformed = self._starts_call(rest)
            rest = self._channels.get_body(rest).partition(self._markers.closing)[0]
        if reasoning is None or (not reasoning and self._markers != THINK):
            reasoning, rest = _split_inline_reasoning(rest)
        if self._channels:
            return Completion(rest, reasoning, has_malformed_call=is_malformed)
        if is_partial:
            return Completion(self._calls.before_any_call(rest) if self._calls else rest, reasoning)
        content, calls = self._split_calls(rest, tools)
        return Completion(content, reasoning, calls, self._starts_call(content))

    def _starts_call(self, text: str) -> bool:
        return self._calls is not None and self._calls.starts_call(text)

    def _split_calls(self, text: str, tools: Tools) -> tuple[str, list[Message]]:
        return self._calls.split(text, tools) if self._calls else (text, [])

    def _is_undecided(self, text: str) -> bool:
        """Returns whether the start of an unfinished message leaves open which part it is."""
        start = text.lstrip()
        if self._channels:
            return not start.startswith((self._markers.opening, self._channels.content_opening))
        return self._markers.opening.startswith(start)


def _split_inline_reasoning(text: str) -> tuple[str, str]:
    reasoning, rest = THINK.split(text)
    inline, after = split_inline_block(text)
    if inline is not None and not text.lstrip().startswith(THINK.opening):
        return inline.strip(), after.lstrip()
    return reasoning or "", rest
