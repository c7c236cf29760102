"""Random models of about a billion parameters, and rows that are long enough to keep a GPU busy."""

import random
from pathlib import Path

import torch

from tests.support.large_models import QWEN3_30B_A3B
from tests.support.tiny.language_models import FAMILIES, save_model
from tests.support.tiny.rows import WORDS, assistant, user, write_jsonl

ONE_BILLION = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True, "max_position_embeddings": 8192,
}  # fmt: skip


# The last two have a few layers of the published widths.
LARGE_FAMILIES = {
    "llama": ("llama", ONE_BILLION),
    "qwen3_moe": ("qwen3_moe", QWEN3_30B_A3B | {"num_hidden_layers": 2}),
    "qwen3_5": ("qwen3_5_text", {"num_hidden_layers": 4, "vocab_size": 128256}),
}


def save_large_model(device, small=False, family="llama"):
    folder = Path(f"large-{family}").absolute()
    if not folder.exists():
        with torch.device(device):
            save_model(folder, *(FAMILIES if small else LARGE_FAMILIES)[family], dtype=torch.bfloat16)
    return folder


def write_long_pairs(count, words=600):
    """Returns a file of preference pairs, whose completions have up to `words` words."""
    generator = random.Random(0)

    def text(share):
        return " ".join(generator.choices(WORDS, k=generator.randint(1, int(share * words))))

    rows = [
        {"prompt": [user(f"{n} {text(0.5)}")], "chosen": [assistant(text(1))], "rejected": [assistant(f"no {text(1)}")]}
        for n in range(count)
    ]
    return write_jsonl(f"pairs-{count}-{words}.jsonl", rows)
