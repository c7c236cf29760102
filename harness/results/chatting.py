"""A conversation with a model, its replies written as they come."""

from dataclasses import dataclass, field
from typing import Any, TextIO

import torch
from transformers import TextStreamer

from harness.data.layouts import Conversation
from harness.data.rendering import Renderer
from harness.data.rows import BadRowError
from harness.errors import UserError
from harness.models.policy import Policy
from harness.tracking.console import CONTROL_CHARACTERS


class _Printer(TextStreamer):
    def __init__(self, tokenizer: Any, output: TextIO, end_tokens: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._output, self._end_tokens, self.text = output, end_tokens, ""

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or int(value) not in self._end_tokens:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        print(text.translate(CONTROL_CHARACTERS), end="\n" * stream_end, file=self._output, flush=True)


@dataclass
class Chat:
    policy: Policy
    system: str | None
    max_new_tokens: int
    sampling: dict[str, Any]
    """In place of the model's own generation settings."""
    turns: list[dict[str, Any]] = field(default_factory=list)

    @torch.no_grad()
    def reply(self, text: str, output: TextIO) -> None:
        lm, tokenizer = self.policy.lm, self.policy.tokenizer
        turns = [*self.turns, {"role": "user", "content": text}]
        ids = self._prompt(turns).to(lm.device)
        room = getattr(self.policy.config, "max_position_embeddings", None) or ids.shape[1] + self.max_new_tokens
        if ids.shape[1] >= room:
            raise UserError(f"The conversation has outgrown the model's {room:,} tokens. /clear starts another.")
        printer = _Printer(tokenizer, output, lm.generation_config.eos_token_id or [])
        lm.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(self.max_new_tokens, room - ids.shape[1]),
            streamer=printer,
            num_beams=1,
            use_cache=True,
            **self.sampling,
        )
        self.turns = [*turns, {"role": "assistant", "content": printer.text.strip()}]

    def _prompt(self, turns: list[dict[str, Any]]) -> torch.Tensor:
        """Rendered as in training."""
        opening = [{"role": "system", "content": self.system}] if self.system else []
        try:
            ids = Renderer(self.policy.tokenizer, 2**31).prompt_ids(Conversation([*opening, *turns], ()))
        except BadRowError as error:
            raise UserError(f"The conversation cannot be rendered: {error}.") from None
        return torch.from_numpy(ids).long()[None]
