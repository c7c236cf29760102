"""Records become token ids and a mask."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import tokenizers

from harness.contracts import IMAGE_TOKEN, ImageFormat, Tokens, common_prefix_length
from harness.data.image_tokens import with_image_tokens
from harness.data.layouts import Conversation, Document
from harness.data.messages import LONE_SURROGATE, Message
from harness.data.rows import BadRowError, RunningText, Warn
from harness.data.templates import USE_PLAIN, ChatTemplate, adds_bos
from harness.errors import UserError
from harness.storage.cache import digest

FEW_TOKENS = 3
CHARACTERS_PER_TOKEN = 8  # generous; only a first guess at how much of a long text can matter


class TemplateDropsContentError(UserError):
    pass


def tokenizer_digest(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else tokenizer.get_vocab()
    return digest(rules, tokenizer.special_tokens_map, tokenizer.chat_template, tokenizers.__version__)


class Renderer:
    """Sequences may come out longer than `max_length`, though never by much: cutting is the caller's."""

    def __init__(self, tokenizer: Any, max_length: int, images: ImageFormat | None = None) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.images = images
        self._template, self._adds_bos = ChatTemplate(tokenizer), adds_bos(tokenizer)

    def fingerprint(self) -> str:
        return digest(tokenizer_digest(self.tokenizer), self.max_length, self.images and self.images.fingerprint())

    def prompt_ids(self, conversation: Conversation) -> np.ndarray:
        """What the model is given to reply to."""
        prompt = self._template.without_terminators(conversation.prompt)
        text = self._template.render(prompt, conversation.tools, open_reply=True)
        self._check_nothing_is_dropped(prompt, conversation, text)
        return self._with_images(_all_supervised(self._encode_opening(text)[1]), conversation).ids

    def conversation(self, conversation: Conversation, reply: Sequence[Message], supervise: str, warn: Warn) -> Tokens:
        messages = self._template.without_terminators([*conversation.prompt, *reply])
        text = self._template.render(messages, conversation.tools)
        self._check_nothing_is_dropped(messages, conversation, text)
        if (reasoning := _reasoning(messages[-1])) and reasoning not in text:
            warn("has reasoning in its last replies, which the chat template leaves out")
        visible, ids = self._encode_opening(text)
        if supervise == "everything":
            return self._with_images(_all_supervised(ids), conversation)
        supervised = np.zeros(len(ids), dtype=bool)
        first = len(conversation.prompt) if supervise == "last_reply" else 0
        for span in self._template.reply_spans(messages, conversation.tools, text, first):
            start, end = (self._tokens_before(position, visible, ids) for position in span)
            supervised[max(start, 1) : end] = True
            if end >= self.max_length:
                break
        return self._with_images(Tokens(ids, supervised), conversation)

    def _check_nothing_is_dropped(self, messages: list[Message], conversation: Conversation, text: str) -> None:
        dropped = self._template.dropped_content(messages, conversation.tools, text)
        if conversation.pictures and text.count(IMAGE_TOKEN) != len(conversation.pictures):
            dropped = "images"
        if dropped:
            raise TemplateDropsContentError(f"the chat template would drop the {dropped}. {USE_PLAIN}.")

    def _with_images(self, tokens: Tokens, conversation: Conversation) -> Tokens:
        if not self.images:
            return tokens
        return with_image_tokens(tokens, conversation.pictures, self.images, self.tokenizer, self.max_length)

    def document(self, document: Document) -> list[Tokens]:
        """One sequence, or consecutive blocks of a text file that is all one document."""
        content = document.content
        if isinstance(content, list):
            if max(content, default=0) >= len(self.tokenizer):
                raise BadRowError("input_ids", f"holds {max(content)}, but there are {len(self.tokenizer)} tokens")
            ids, supervised = _all_supervised(np.array(content, dtype=np.int32))
            return [Tokens(ids, supervised & np.array(document.supervised, dtype=bool))]
        if isinstance(content, RunningText):
            ids = self._known(self._encode(self._text_of(document)))
            starts = range(0, len(ids) - 1, self.max_length - 1)  # each block opens with the last one's end
            return [_all_supervised(ids[start : start + self.max_length]) for start in starts]
        return [_all_supervised(self._known(self._encode_opening(self._text_of(document))[1]))]

    def pieces(self, document: Document) -> list[Tokens]:
        """All of a document, in stretches of at most `max_length`."""
        content = document.content
        if isinstance(content, list):
            if not all((document.supervised or ())[1:]):
                raise BadRowError("labels", "masks tokens, and packed blocks train on all. Set stage.packing=false")
            ids = self.document(document)[0].ids
        else:
            ids = self._known(self._encode(self._text_of(document)))
        return [_all_supervised(ids[start : start + self.max_length]) for start in range(0, len(ids), self.max_length)]

    def _known(self, ids: np.ndarray) -> np.ndarray:
        unknown = int((ids[:-1] == self.tokenizer.unk_token_id).sum())
        if unknown > max(FEW_TOKENS, len(ids) / 2):
            raise BadRowError(None, "is text that the tokenizer mostly does not know. Set model.tokenizer")
        return ids

    def _text_of(self, document: Document) -> str:
        text, bos, eos = cast(str, document.content), self.tokenizer.bos_token, self.tokenizer.eos_token or ""
        if not document.is_enclosed:
            return text
        if isinstance(text, RunningText):
            return text + eos * text.ends_document
        return (bos + text.removeprefix(bos) if self._adds_bos else text).removesuffix(eos) + eos

    def _tokens_before(self, position: int, text: str, ids: np.ndarray) -> int:
        """Counted as sampling would see them: by tokenising the text up to there."""
        return len(ids) if position >= len(text) else common_prefix_length([self._encode(text[:position]), ids])

    def _encode_opening(self, text: str) -> tuple[str, np.ndarray]:
        """Tokenise only as much as could survive the cut, with a wide margin."""
        size = CHARACTERS_PER_TOKEN * (self.max_length + 64)
        while len(ids := self._encode(text[:size])) < self.max_length + 64 and size < len(text):
            size *= 4
        return text[:size], ids

    def _encode(self, text: str) -> np.ndarray:
        if LONE_SURROGATE.search(text):
            raise BadRowError(None, "holds half of a Unicode character. Remove the stray \\ud800-\\udfff escape")
        return np.array(self.tokenizer.encode(text, add_special_tokens=False), dtype=np.int32)


class Ending(NamedTuple):
    tokens: list[int]
    """Any of them ends a reply."""
    tail: np.ndarray
    """What the template writes after that."""


def reply_ending(tokenizer: Any, known: int | list[int] | None = None) -> Ending:
    """`known` are the model's own end tokens. A base model's do not include the template's."""
    question, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}
    renderer = Renderer(tokenizer, max_length=4096)
    ids, supervised = renderer.conversation(Conversation([question], ()), [reply], "last_reply", lambda _: None)
    end = supervised.nonzero()[0][-1]
    templates = int(ids[end]) if ids[end] in tokenizer.added_tokens_decoder else None
    tokens = [*(known if isinstance(known, list) else [known]), tokenizer.eos_token_id, templates]
    return Ending([token for token in dict.fromkeys(tokens) if token is not None], ids[end + 1 :])


def _reasoning(message: Message) -> str:
    inline, found, _ = message["content"].partition("</think>")
    separate = message.get("reasoning_content") or message.get("thinking") or ""
    return str(inline.rpartition("<think>")[2] if found else separate).strip()


def _all_supervised(ids: np.ndarray) -> Tokens:
    return Tokens(ids, np.arange(len(ids)) > 0)
