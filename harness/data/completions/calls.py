"""Finds the tool calls in a completion, in the notation of its chat template."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from harness.data.completions.arguments import JsonArguments, KeyValueArguments, find_key_value_notation
from harness.data.completions.literals import read_json
from harness.data.completions.markup import TAG, cut_from_last_tag, get_first_piece, make_loose_pattern, skip_markup
from harness.data.completions.probes import KEYS, NAME, NUMBERS, SECOND_NAME, STRINGS, TemplateProbes
from harness.data.completions.reasoning import Channels, ReasoningMarkers
from harness.data.messages.values import Message

FUNCTION_NAME = r"[\w.\-/]{1,200}+"
ARGUMENT_KEYS = ("arguments", "parameters", "args")
Tools = Sequence[Message]


class JsonCall:
    """The notation in which a call is one JSON object, which holds the name and the arguments."""

    start = r"(?=\{)"

    def read(self, text: str, start: re.Match[str], tools: Tools) -> tuple[Message, int]:
        call, end = read_json(text, start.end())
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError("the call has no name")
        arguments = next((call[key] for key in ARGUMENT_KEYS if key in call), None)
        if not isinstance(arguments, dict):
            raise ValueError("the call has no arguments")
        identity = {"id": call["id"]} if "id" in call else {}
        return identity | _make_tool_call(call["name"], arguments), end


@dataclass(frozen=True)
class NamedCall:
    """The notation in which a call is the function's name, followed by its arguments."""

    after_name: str
    """A regular expression for the text between the name and the arguments."""
    arguments: JsonArguments | KeyValueArguments

    @property
    def start(self) -> str:
        return rf"(?P<name>{FUNCTION_NAME})\s*+{self.after_name}"

    def read(self, text: str, start: re.Match[str], tools: Tools) -> tuple[Message, int]:
        arguments, end = self.arguments.read(text, start.end(), _find_string_keys(tools, start["name"]))
        return _make_tool_call(start["name"], arguments), end


@dataclass(frozen=True)
class CallNotation:
    """How a template writes a run of calls: the text before the first, between two, and after the last."""

    opening: str
    call: JsonCall | NamedCall
    separator: str
    closing: str

    def split(self, text: str, tools: Tools) -> tuple[str, list[Message]]:
        """Returns the text around the calls, and the calls. From a malformed call on, all is left as text."""
        # A call that no marker announces must be the first thing in the completion.
        opening = _make_any_name_pattern(self.opening) or rf"\A\s*+(?:{TAG.pattern})?"
        first = re.compile(rf"{opening}\s*+{self.call.start}")
        further = re.compile(rf"\s*+{_make_any_name_pattern(self.separator)}\s*+{self.call.start}")
        texts: list[str] = []
        calls: list[Message] = []
        position = 0
        start = first.search(text)
        with suppress(ValueError):
            while start:
                call, end = self.call.read(text, start, tools)
                calls.append(call)
                texts.append(text[position : max(position, start.start())])
                position = skip_markup(self.closing, text, end)
                start = further.match(text, end) or first.search(text, position)
        if not calls:
            return text, []
        texts.append(text[position:])
        return "\n".join(filter(None, [texts[0].rstrip(), *map(str.strip, texts[1:])])), calls

    def starts_call(self, text: str) -> bool:
        """Returns whether the text holds the start of a call, which need not be well formed."""
        if opening := _make_any_name_pattern(self.opening):
            return re.search(opening, text) is not None
        return re.match(rf"\s*+(?:{TAG.pattern})?\s*+\{{\s*+[\"']name[\"']", text) is not None

    def before_any_call(self, text: str) -> str:
        """Returns the text up to where a call may be starting."""
        if marker := get_first_piece(self.opening):
            return text.partition(marker)[0]
        return "" if re.match(rf"\s*+(?:{TAG.pattern})?\s*+\{{", text) else text


def find_notation(probes: TemplateProbes, markers: ReasoningMarkers, channels: Channels | None) -> CallNotation | None:
    """Returns None if the template writes no calls, or writes them in a way that is not understood."""

    def render(arguments: dict[str, str] | dict[str, int]) -> str:
        turn = probes.calling_turn(arguments)
        messages = turn.split(channels.header) if channels else [turn.rpartition(markers.closing)[2]]
        return next((message for message in messages if NAME in message), "")

    try:
        opening, call, closing = _find_call(render, has_channels=channels is not None)
    except ValueError:
        return None
    if isinstance(call, NamedCall) and not opening.strip():
        return None  # any word could then be taken for a name
    return CallNotation(opening, call, _find_separator(probes, render(NUMBERS), opening, closing), closing)


def _find_call(render: Callable[..., str], *, has_channels: bool) -> tuple[str, JsonCall | NamedCall, str]:
    """Returns the text before a single call, how to read the call, and the text after it."""
    text = render(NUMBERS)
    name_start = text.rindex(NAME)
    name_end = name_start + len(NAME)
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = read_json(text, brace.start())
            if brace.start() < name_start < end:
                return text[: brace.start()], JsonCall(), text[end:]
            if value == NUMBERS:
                after_name = _make_header_pattern(text[name_end : brace.start()], has_channels=has_channels)
                return text[:name_start], NamedCall(after_name, JsonArguments()), text[end:]
    after_name, arguments, closing = find_key_value_notation(render(STRINGS), text, render({}))
    return text[:name_start], NamedCall(make_loose_pattern(after_name), arguments), closing


def _make_header_pattern(after_name: str, *, has_channels: bool) -> str:
    """Returns the pattern that follows a function's name. With channels, models reorder the header's fields."""
    return (
        rf".{{0,80}}?{make_loose_pattern(cut_from_last_tag(after_name))}"
        if has_channels
        else make_loose_pattern(after_name)
    )


def _find_separator(probes: TemplateProbes, single: str, opening: str, closing: str) -> str:
    """Returns the text between two calls. For a template that writes only one, it is a guess."""
    pair = probes.calling_turn(NUMBERS, (NAME, SECOND_NAME))
    call = single[len(opening) : len(single) - len(closing)]
    second_call_start = call.partition(KEYS[0])[0].replace(NAME, SECOND_NAME)
    between, found, _ = pair.partition(call)[2].partition(second_call_start)
    return between.replace(SECOND_NAME, NAME) if found else closing + opening


def _make_any_name_pattern(markup: str) -> str:
    """Returns a pattern for the markup with any function name in it, since some templates write the name twice."""
    return make_loose_pattern(markup).replace(NAME, FUNCTION_NAME)


def _make_tool_call(name: str, arguments: dict[str, object]) -> Message:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _find_string_keys(tools: Tools, name: str) -> set[str]:
    """Returns the parameters that the tool's schema declares to be strings."""
    for tool in tools:
        match tool:
            case {"function": {"name": declared, "parameters": {"properties": dict(schemas)}}} if declared == name:
                return {key for key, schema in schemas.items() if _is_string(schema)}
    return set()


def _is_string(schema: object) -> bool:
    return isinstance(schema, dict) and schema.get("type") in ("string", ["string"], ["string", "null"])
