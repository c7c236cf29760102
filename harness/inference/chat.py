"""A conversation with a model, whose responses are streamed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import numpy as np
import torch

from harness.core.errors import UserError
from harness.core.types import IMAGE_TOKEN
from harness.data.chat.renderer import Renderer
from harness.data.completions.parser import CompletionParser
from harness.data.messages.image_marks import IMAGE_MARK
from harness.data.messages.values import Message
from harness.data.rows import BadRowError
from harness.data.schemas.records import Conversation
from harness.inference.completion_printer import CompletionPrinter
from harness.models.packing.decoding import collate_left_padded
from harness.models.policy import Policy
from harness.storage.images import ImageRef, UnusableImageError, inspect_image


@dataclass
class ChatSession:
    """The turns and images of one conversation with a model."""

    policy: Policy
    system: str | None
    max_new_tokens: int
    sampling: Mapping[str, object]
    """Options for `generate` that override the model's own generation config."""
    turns: list[Message] = field(default_factory=list)
    images: list[ImageRef] = field(default_factory=list)
    """The images of the turns so far, followed by those attached to the next turn."""

    def __post_init__(self) -> None:
        self._parser = CompletionParser(self.policy.tokenizer)
        self.policy.input_embedder.set_image_source(lambda id_: next(each for each in self.images if each.id == id_))

    def show(self, path: str) -> None:
        """Attaches an image to the start of the next turn."""
        if not self.policy.is_vlm:
            raise UserError("This model takes no images. Name a VLM.")
        try:
            self.images.append(inspect_image(str(Path(path).expanduser())))
        except UnusableImageError as error:
            raise UserError(f"{path} {error}. Name an image.") from None

    def clear(self) -> None:
        self.turns = []
        self.images = []

    @torch.no_grad()
    def reply(self, text: str, output: TextIO, reasoning_output: TextIO) -> None:
        """Adds a user turn, and writes the model's response while it is generated."""
        lm = self.policy.lm
        waiting = len(self.images) - sum(turn["content"].count(IMAGE_MARK) for turn in self.turns)
        text = text.replace(IMAGE_TOKEN, "").strip() if self.images else text  # users may type it, as in their data
        turns = [*self.turns, {"role": "user", "content": IMAGE_MARK * waiting + text}]
        ids = self._prompt(turns)
        max_length = getattr(self.policy.config, "max_position_embeddings", None) or len(ids) + self.max_new_tokens
        if len(ids) >= max_length:
            raise UserError(f"The conversation has outgrown the model's {max_length:,} tokens. /clear starts another.")
        end_tokens = lm.generation_config.eos_token_id or []
        printer = CompletionPrinter(self._parser, ids.tolist(), end_tokens, output, reasoning_output)
        batch = collate_left_padded([ids], None, lm.device)
        lm.generate(
            **{"input_ids": batch.input_ids} | self.policy.embed_inputs(batch),
            attention_mask=batch.attention_mask,
            max_new_tokens=min(self.max_new_tokens, max_length - len(ids)),
            streamer=printer,
            num_beams=1,
            use_cache=True,
            **self.sampling,
        )
        completion = printer.completion
        self.turns = [*turns, completion.as_message() | {"content": completion.content.strip()}]

    def _prompt(self, turns: list[Message]) -> np.ndarray:
        """Returns the conversation's token ids, rendered as in training."""
        opening = [{"role": "system", "content": self.system}] if self.system else []
        if not self._parser.template_knows_reasoning:
            turns = list(map(_with_inline_reasoning, turns))
        renderer = Renderer(self.policy.tokenizer, 2**31, self.policy.tiler)
        try:
            return renderer.prompt_ids(Conversation([*opening, *turns], (), image_refs=tuple(self.images)))
        except BadRowError as error:
            raise UserError(f"The conversation cannot be rendered: {error}.") from None


def _with_inline_reasoning(turn: Message) -> Message:
    """Under a template without a place for reasoning, a model has learnt it as content, in earlier turns too."""
    if reasoning := turn.get("reasoning_content"):
        return turn | {"content": f"<think>\n{reasoning}\n</think>\n\n{turn['content']}"}
    return turn
