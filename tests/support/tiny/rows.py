"""Seeded rows of very uneven length."""

import json
import random
from pathlib import Path

WORDS = ["what", "is", "the", "capital", "of", "water", "how", "many", "days", "planet", "blue", "7", "do", "I"]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def _phrase(generator, longest):
    return " ".join(generator.choices(WORDS, k=generator.randint(1, longest)))


def chats(count, seed=0, longest=30):
    generator = random.Random(seed)
    rows = []
    for index in range(count):
        messages = [
            user(f"{index} {_phrase(generator, 8)}"),
            assistant(_phrase(generator, 1 if index % 4 == 0 else longest)),
        ]
        if index % 3 == 1:
            messages += [user(_phrase(generator, 4)), assistant(_phrase(generator, 6))]
        rows.append({"messages": messages})
    return rows


def pairs(count, seed=0):
    generator = random.Random(seed)
    rows = []
    for index in range(count):
        opening = "the water " if index % 2 else ""  # completions that start alike share more than the prompt
        chosen, rejected = (f"{opening}{word} {_phrase(generator, 12)}" for word in ("yes", "no"))
        rows.append({"prompt": f"{index} {_phrase(generator, 10)}", "chosen": chosen, "rejected": rejected})
    return rows


def labelled(count):
    rows = enumerate(pairs(count))
    return [{"prompt": row["prompt"], "completion": row["chosen"], "label": index % 2 == 0} for index, row in rows]


def prompts(count):
    return [{"prompt": row["prompt"]} for row in pairs(count)]


def texts(count):
    return [{"text": row["messages"][1]["content"] * 3} for row in chats(count)]


def triplets(count):
    return [{"anchor": row["prompt"], "positive": row["chosen"], "negative": row["rejected"]} for row in pairs(count)]


ROWS = {
    "embed": triplets,
    "sft": chats,
    "distill": chats,
    "pt": texts,
    "rm": pairs,
    "dpo": pairs,
    "kto": labelled,
    "ppo": prompts,
    "grpo": prompts,
}


def write_jsonl(path, rows):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def stage_rows(stage, count, folder="."):
    return write_jsonl(Path(folder) / f"{stage}-{count}.jsonl", ROWS[stage](count))
