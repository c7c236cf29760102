"""Detects the dataset format of a row from its columns, and parses it into a conversation or a document."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from harness.data.messages.tool_calls import to_tools
from harness.data.messages.values import LABELS, Turns, to_list, to_structure, to_text
from harness.data.rows import BadRowError, TextChunk
from harness.data.schemas.column_names import COMPLETIONS, CONVERSATIONS, DOCUMENTS, PAIR, PROMPTS, REFERENCE
from harness.data.schemas.columns import RowColumns
from harness.data.schemas.formats import axolotl, swift, verl
from harness.data.schemas.prompt_settings import apply_prompt_settings, supply_missing_prompt
from harness.data.schemas.prompts import parse_demonstration, parse_preference, parse_prompt_only, read_text_column
from harness.data.schemas.records import Conversation, Document, Record
from harness.data.schemas.turns import holds_turns
from harness.data.settings import SourceSettings

IGNORED_LABEL = -100
RESERVED_TEMPLATE_OPTIONS = ("messages", "tools", "add_generation_prompt", "chat_template", "tokenize")
DEFAULT_SOURCE_SETTINGS = SourceSettings()
"""Settings that parse a row as it is written, with no system prompt or prompt template."""


def to_record(columns: RowColumns, kind: str, settings: SourceSettings = DEFAULT_SOURCE_SETTINGS) -> Record | None:
    """Returns the row as a record, or None if it fits no format. The `kind` that the stage takes is tried first."""
    supply_missing_prompt(columns, settings)
    if columns.first_filled("image", "images") and not columns.first(*PROMPTS, *PAIR):
        return _parse_caption_row(columns, kind, settings)
    if kind == "prompts":
        conversation = _parse_prompt_row(columns, settings)
        return conversation or (_parse_document(columns) if columns.first_filled(*DOCUMENTS) else None)
    if kind in ("documents", "blocks") and columns.first_filled(*DOCUMENTS):
        return _parse_document(columns)
    if columns.first_filled(*PAIR) or (columns.first(*PAIR) and not columns.first_filled(*COMPLETIONS, *CONVERSATIONS)):
        prompt, completions = parse_preference(columns)
    elif columns.first_filled(*DOCUMENTS) and not columns.first_filled(*PROMPTS, *COMPLETIONS):
        return _parse_document(columns)
    elif kind == "demonstrations" and _is_empty_and_undesirable(columns):
        prompt = parse_prompt_only(columns)[0]
        completions = ([{"role": "assistant", "content": ""}],)
    elif columns.first(*PROMPTS):
        prompt, completions = parse_demonstration(columns)
    elif columns.first(*DOCUMENTS) and not columns.first(*COMPLETIONS):
        return _parse_document(columns)
    else:
        axolotl.check_has_no_segments(columns.get)
        return None
    conversation = replace(_start_conversation(prompt, columns, settings), completions=completions)
    return _add_label(conversation, columns) if len(completions) == 1 else conversation


def _parse_caption_row(columns: RowColumns, kind: str, settings: SourceSettings) -> Record | None:
    """Parses a row of an image and its caption. The prompt is the image alone."""
    name = columns.first("caption", *COMPLETIONS, "text")
    if name is None or kind in ("documents", "blocks"):
        return _parse_document(columns) if name == "text" else None
    caption = to_text(columns[name], columns.field(name))
    conversation = _start_conversation([{"role": "user", "content": ""}], columns, settings)
    if kind == "prompts":
        return replace(conversation, columns=columns.read_all() | {"answer": caption, "prompt": ""})
    return _add_label(replace(conversation, completions=([{"role": "assistant", "content": caption}],)), columns)


def _start_conversation(prompt: Turns, columns: RowColumns, settings: SourceSettings) -> Conversation:
    """Returns a conversation with its prompt, tools and template options, but no completions yet."""
    swift.check_sides_share_inputs(columns.get)
    has_system_column = columns.first_filled("system") and columns["system"] != []
    if has_system_column and not (prompt and prompt[0]["role"] == "system"):
        prompt = [{"role": "system", "content": read_text_column(columns, "system")}, *prompt]
    elif has_system_column and columns["system"] != prompt[0]["content"]:
        columns.mark_unread("system")
    listed_in = columns.first_filled("tools", "functions") or "tools"
    return Conversation(
        prompt=apply_prompt_settings(prompt, columns, settings),
        completions=(),
        tools=to_tools(columns[listed_in], columns.field(listed_in)),
        template_options=verl.read_template_options(columns.get) | _read_template_options(columns),
        original_prompt=prompt,
    )


def _read_template_options(columns: RowColumns) -> dict[str, object]:
    if not columns.first_filled("chat_template_kwargs"):
        return {}
    name = columns.field("chat_template_kwargs")
    options = to_structure(columns["chat_template_kwargs"], name)
    if not isinstance(options, Mapping):
        raise BadRowError(name, 'should be an object, such as {"enable_thinking": false}')
    for key in RESERVED_TEMPLATE_OPTIONS:
        if key in options:
            raise BadRowError(f"{name}.{key}", "would replace what we pass to the chat template. Remove it")
    return dict(options)


def _parse_prompt_row(columns: RowColumns, settings: SourceSettings) -> Conversation | None:
    """Parses a row as a prompt to sample from, with all its columns for the reward functions."""
    if name := columns.first_filled("prompt") or columns.first(*PROMPTS):
        prompt, completion = parse_prompt_only(columns)
    elif columns.first_filled(*PAIR):
        prompt = parse_preference(columns)[0]
        completion = None
    else:
        return None
    conversation = _start_conversation(prompt, columns, settings)
    if not prompt or prompt[-1]["role"] not in ("user", "tool"):
        raise BadRowError(name and columns.field(name), "does not end in a user or tool turn. Add one")
    was_text = name and isinstance(columns[name], str) and not holds_turns(columns[name])
    reference = _find_reference_answer(columns, completion)
    answer = {} if reference is None else {"answer": reference}
    # A reward function gets the same types with `data.system_prompt` as without it, so that the key can be swept.
    is_text = was_text and len(conversation.original_prompt) == 1
    shown = conversation.prompt[-1]["content"] if is_text else conversation.prompt
    return replace(conversation, columns=columns.read_all() | answer | {"prompt": shown})


def _find_reference_answer(columns: RowColumns, last_completion: str | None) -> object:
    if name := columns.first_filled("answer", REFERENCE):
        return columns[name]
    if _is_undesirable(columns):
        return None
    if given := columns.first_filled(*COMPLETIONS):
        return columns[given]
    if columns.first_filled("chosen") and columns.first_filled("rejected"):
        with suppress(BadRowError):
            return parse_preference(columns)[1][0][-1]["content"]
    return last_completion or None


def _is_undesirable(columns: RowColumns) -> bool:
    name = columns.first_filled("kto_tag", "label")
    return name is not None and LABELS.get(str(columns[name]).strip().lower()) is False


def _is_empty_and_undesirable(columns: RowColumns) -> bool:
    """Such a row is dropped for its label, so its lack of a completion is no mistake. `harness predict` writes them."""
    is_empty = columns.first("completion") and not columns.first_filled(*COMPLETIONS)
    return bool(columns.first(*PROMPTS) and is_empty and _is_undesirable(columns))


def _add_label(conversation: Conversation, columns: RowColumns) -> Conversation:
    name = columns.first_filled("kto_tag", "label")
    if name is None:
        return conversation
    spelling = str(columns[name]).strip().lower()
    if spelling not in LABELS:
        fix = f"If it says something else, hide it with data.columns.{name}=null"
        raise BadRowError(columns.field(name), f"should be true or false, not '{spelling[:40]}'. {fix}")
    return replace(conversation, desirable=LABELS[spelling], label_column=columns.field(name))


def _parse_document(columns: RowColumns) -> Document:
    """Parses `text`, or `input_ids` with optional `labels` and `attention_mask`. Padding is removed."""
    if columns.first(*DOCUMENTS) == "text":
        text = columns["text"]
        return Document(text if isinstance(text, TextChunk) else to_text(text, columns.field("text")))
    ids = _read_integers(columns, "input_ids", [])
    labels = _read_integers(columns, "labels", ids)
    attended = _read_integers(columns, "attention_mask", [1] * len(ids))
    if not ids or min(ids) < 0:
        raise BadRowError(columns.field("input_ids"), "should be a list of token ids")
    if len(attended) != len(ids):
        raise BadRowError(columns.field("attention_mask"), "should be as long as input_ids")
    has_other_label = any(label not in (token, IGNORED_LABEL) for token, label in zip(ids, labels, strict=False))
    if len(labels) != len(ids) or has_other_label:
        raise BadRowError(
            columns.field("labels"), f"should equal input_ids, with {IGNORED_LABEL} where there is no loss"
        )
    real = [index for index, flag in enumerate(attended) if flag]
    return Document([ids[index] for index in real], [labels[index] != IGNORED_LABEL for index in real])


def _read_integers(columns: RowColumns, name: str, default: list[int]) -> list[int]:
    values = to_list(columns[name], columns.field(name))
    integers = [value for value in values if isinstance(value, int)]
    if len(integers) < len(values):
        raise BadRowError(columns.field(name), "should be a list of whole numbers")
    return integers or default
