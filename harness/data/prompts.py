"""A row's prompt and its replies, from whichever columns hold them."""

import os

from harness.data.columns import CONVERSATIONS, PAIR, PROMPTS, REPLIES, Columns
from harness.data.messages import Message, from_transcript, holds_turns, to_list, to_messages, to_text, to_turns
from harness.data.rows import BadRowError

Turns = list[Message]
Parted = tuple[Turns, tuple[Turns, ...]]


def demonstration(columns: Columns) -> Parted:
    """With one reply, or none."""
    turns, reply = _prompt(columns), columns.first(*REPLIES)
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    if columns.first(*PROMPTS) not in CONVERSATIONS or not answers:
        return turns, (_reply(columns, reply),) if reply else ()
    is_answered = answers[-1] == len(turns) - 1
    if reply and (reply in columns.mapped or (columns.filled(reply) and not is_answered)):
        return turns[:-1] if is_answered else turns, (_reply(columns, reply),)
    return turns[: answers[-1]], (turns[answers[-1] :],)


def bare_prompt(columns: Columns) -> tuple[Turns, str | None]:
    """Without the reply that a conversation may end in, which is returned too."""
    turns = _prompt(columns, columns.filled("prompt"))  # rows made for TRL may keep their `messages` beside it
    if len(turns) > 1 and turns[-1]["role"] == "assistant":
        return turns[:-1], turns[-1]["content"]
    return turns, None


def preference(columns: Columns) -> Parted:
    """With the chosen and the rejected reply, either of which may bring the prompt with it."""
    sides = [_transcript(columns, name) or _reply(columns, name) for name in PAIR]
    prompt = _as_dialogue(_prompt(columns)) if columns.filled(*PROMPTS) else []
    if all(side[0]["role"] != "assistant" for side in sides):
        common, replies = _split_common_turns(sides[0], sides[1], columns)
        return prompt if prompt[-len(common) :] == common else common, replies
    if not prompt:
        return _split_common_text(sides[0], sides[1], columns)
    if prompt[-1:] in sides:  # a `messages` column that holds the chosen reply too
        prompt = prompt[:-1]
    replies = tuple(side[len(prompt) :] if side[: len(prompt)] == prompt else side for side in sides)
    for name, reply in zip(PAIR, replies, strict=True):
        if not prompt or not reply or reply[0]["role"] != "assistant" or prompt[-1]["role"] == "assistant":
            raise BadRowError(
                columns.field(name), "is not a reply to the row's prompt. Give the assistant's turn alone"
            )
    return prompt, replies


def _prompt(columns: Columns, name: str | None = None) -> Turns:
    name = name or str(columns.first(*PROMPTS))
    if name in CONVERSATIONS or holds_turns(columns[name]):
        turns = to_messages(columns[name], columns.field(name))
        opening = 1 if turns and turns[0]["role"] == "system" else 0
        return [*turns[:opening], *_history(columns), *turns[opening:]]
    given = columns.filled("input", *(["question"] if name == "instruction" else []))
    parts = [to_text(columns[part], columns.field(part)) for part in dict.fromkeys(filter(None, (name, given)))]
    return [*_history(columns), {"role": "user", "content": "\n".join(parts)}]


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


def _transcript(columns: Columns, name: str) -> Turns | None:
    return from_transcript(to_text(columns[name], columns.field(name))) if isinstance(columns[name], str) else None


def _as_dialogue(prompt: Turns) -> Turns:
    """A prompt may itself be a transcript that breaks off after `Assistant:`."""
    turns = from_transcript(prompt[0]["content"]) if len(prompt) == 1 else None
    return turns[:-1] if turns and not turns[-1]["content"].strip() else prompt


def _split_common_turns(chosen: Turns, rejected: Turns, columns: Columns) -> Parted:
    common = next((index for index, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    last = min(len(chosen), len(rejected)) - 1 if common is None else common
    if last == 0 or {chosen[last]["role"], rejected[last]["role"]} != {"assistant"}:
        raise BadRowError(columns.field("rejected"), "does not start with the same prompt as the chosen reply")
    for name, turns in zip(PAIR, (chosen, rejected), strict=True):
        if not turns[last].get("tool_calls"):
            to_text(turns[last]["content"], columns.field(name))
    return chosen[:last], (chosen[last:], rejected[last:])


def _split_common_text(chosen: Turns, rejected: Turns, columns: Columns) -> Parted:
    """Only where nothing else in the row could be the prompt: two answers often start alike."""
    if name := columns.first(*PROMPTS):
        raise BadRowError(columns.field(name), "is empty. Fill it in")
    texts = [side[0]["content"] for side in (chosen, rejected)]
    common = os.path.commonprefix([text.rstrip() for text in texts])  # noqa: RUF071
    end = max(common.rfind(" "), common.rfind("\n"), 0)  # never inside a word
    has_prose = any(isinstance(value, str) and " " in value.strip() for value in columns.unread().values())
    if has_prose or not common[:end].strip() or len(chosen) + len(rejected) > 2:
        raise BadRowError(None, f"has no prompt. Found {columns.found}. {columns.suggest_mapping('prompt')}")
    replies = tuple([{"role": "assistant", "content": text[end + 1 :]}] for text in texts)
    return [{"role": "user", "content": common[:end]}], replies
