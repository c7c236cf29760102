"""Every layout of a row becomes a conversation or a document."""

import os
from dataclasses import dataclass, field
from typing import Any

from harness.data.columns import CONVERSATIONS, DOCUMENTS, PAIR, PROMPTS, REPLIES, Columns
from harness.data.messages import Message, from_transcript, to_list, to_messages, to_text, to_tools, to_turns
from harness.data.rows import BadRowError, RunningText

Turns = list[Message]
LABELS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


@dataclass(frozen=True)
class Conversation:
    prompt: Turns
    replies: tuple[Turns, ...]
    """None for a bare prompt, one, or the chosen and the rejected."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    desirable: bool | None = None


@dataclass(frozen=True)
class Document:
    content: str | list[int]


Record = Conversation | Document


def to_record(columns: Columns) -> Record | None:
    """None if the columns fit no layout."""
    if columns.has_images():
        raise BadRowError("image", "the model reads only text. Remove the images")
    if columns.filled(*PAIR) or (columns.first(*PAIR) and not columns.filled(*REPLIES, *CONVERSATIONS)):
        prompt, replies = _preference(columns)
    elif columns.filled(*DOCUMENTS) and not columns.filled(*PROMPTS, *REPLIES):
        return _document(columns)
    elif columns.first(*PROMPTS):
        prompt, replies = _demonstration(columns)
    elif columns.first(*DOCUMENTS) and not columns.first(*REPLIES):
        return _document(columns)
    else:
        return None
    if columns.filled("system") and not (prompt and prompt[0]["role"] == "system"):
        prompt = [{"role": "system", "content": to_text(columns["system"], columns.field("system"))}, *prompt]
    tools = to_tools(columns["tools"], columns.field("tools"))
    return Conversation(prompt, replies, tools, _label(columns) if len(replies) == 1 else None)


def _demonstration(columns: Columns) -> tuple[Turns, tuple[Turns, ...]]:
    turns = _prompt(columns)
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    is_whole = columns.first(*PROMPTS) in CONVERSATIONS and bool(answers)
    reply = columns.first(*REPLIES)
    if reply and not (is_whole and (answers[-1] == len(turns) - 1 or not columns.filled(reply))):
        return turns, (_reply(columns, reply),)
    if is_whole:
        return turns[: answers[-1]], (turns[answers[-1] :],)
    return turns, ()


def _prompt(columns: Columns) -> Turns:
    name = str(columns.first(*PROMPTS))
    if name in CONVERSATIONS:
        return to_messages(columns[name], columns.field(name))
    if name != "instruction":
        return _history(columns) + to_turns(columns[name], columns.field(name), "user")
    given = to_text(columns["input"], columns.field("input"), may_be_empty=True)
    instruction = to_text(columns[name], columns.field(name), may_be_empty=bool(given))
    return [*_history(columns), {"role": "user", "content": "\n".join(filter(None, (instruction, given)))}]


def _history(columns: Columns) -> Turns:
    turns = []
    for index, exchange in enumerate(to_list(columns["history"], columns.field("history"))):
        where = f"{columns.field('history')}[{index}]"
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRowError(where, "should be a list of a question and its answer")
        turns += to_turns(exchange[0], where, "user") + to_turns(exchange[1], where, "assistant")
    return turns


def _reply(columns: Columns, name: str) -> Turns:
    turns = to_turns(columns[name], columns.field(name), "assistant")
    if not any(turn["role"] == "assistant" for turn in turns):
        raise BadRowError(columns.field(name), "has no assistant turn. Add the reply")
    return turns


def _preference(columns: Columns) -> tuple[Turns, tuple[Turns, ...]]:
    chosen, rejected = (_reply(columns, name) for name in PAIR)
    if all(isinstance(columns[name], str) for name in PAIR):
        transcripts = [from_transcript(columns[name]) for name in PAIR]
        if transcripts[0] and transcripts[1]:
            return _split_common_turns(transcripts[0], transcripts[1], columns)
        if not columns.filled(*PROMPTS):
            return _split_common_text(chosen[0]["content"], rejected[0]["content"], columns)
    if chosen[0]["role"] != "assistant" or not columns.first(*PROMPTS):
        return _split_common_turns(chosen, rejected, columns)
    return _as_dialogue(_prompt(columns)), (chosen, rejected)


def _as_dialogue(prompt: Turns) -> Turns:
    """A prompt may itself be a transcript that breaks off after `Assistant:`."""
    turns = from_transcript(prompt[0]["content"]) if len(prompt) == 1 else None
    return turns[:-1] if turns and not turns[-1]["content"].strip() else prompt


def _split_common_turns(chosen: Turns, rejected: Turns, columns: Columns) -> tuple[Turns, tuple[Turns, ...]]:
    common = next((index for index, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    last = min(len(chosen), len(rejected)) - 1 if common is None else common
    if last == 0 or {chosen[last]["role"], rejected[last]["role"]} != {"assistant"}:
        raise _no_common_prompt(columns)
    for name, turns in zip(PAIR, (chosen, rejected), strict=True):
        if not turns[last].get("tool_calls"):
            to_text(turns[last]["content"], columns.field(name))
    return chosen[:last], (chosen[last:], rejected[last:])


def _split_common_text(chosen: str, rejected: str, columns: Columns) -> tuple[Turns, tuple[Turns, ...]]:
    common = os.path.commonprefix([chosen.rstrip(), rejected.rstrip()])  # noqa: RUF071
    end = max(common.rfind(" "), common.rfind("\n"))  # never inside a word
    if not common[: max(end, 0)].strip():
        raise _no_common_prompt(columns)
    replies = tuple([{"role": "assistant", "content": text[end + 1 :]}] for text in (chosen, rejected))
    return [{"role": "user", "content": common[:end]}], replies


def _no_common_prompt(columns: Columns) -> BadRowError:
    if name := columns.first(*PROMPTS):
        if not columns.filled(name):
            return BadRowError(columns.field(name), "is empty. Fill it in")
        return BadRowError(columns.field("rejected"), "does not start with the same prompt as the chosen reply")
    advice = columns.suggest_mapping("prompt")
    return BadRowError(None, f"has no prompt, and the two replies share none. Found {columns.found}. {advice}")


def _label(columns: Columns) -> bool | None:
    name = columns.filled("kto_tag", "label")
    if name is None:
        return None
    spelling = str(columns[name]).strip().lower()
    if spelling not in LABELS:
        remedy = f"If it says something else, hide it with data.columns.{name}=null"
        raise BadRowError(columns.field(name), f"should be true or false, not '{spelling[:40]}'. {remedy}")
    return LABELS[spelling]


def _document(columns: Columns) -> Document:
    if columns.first(*DOCUMENTS) == "text":
        text = columns["text"]
        return Document(text if isinstance(text, RunningText) else to_text(text, columns.field("text")))
    ids = to_list(columns["input_ids"], columns.field("input_ids"))
    if not ids or not all(type(token) is int and token >= 0 for token in ids):
        raise BadRowError(columns.field("input_ids"), "should be a list of token ids")
    return Document(ids)
