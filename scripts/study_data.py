#!/usr/bin/env python3
"""Writes a task on which a CPU can compare methods: restoring the case and punctuation of GSM8K's short sentences."""

import argparse
import json
import random
import re
from itertools import islice
from pathlib import Path

SENTENCE = re.compile(r"[A-Z].*?[.?](?=\s+[A-Z]|$)")
WORDS = range(5, 12)
ROWS = {"train": 320, "val": 100, "test": 300, "pairs": 160}


def read_rows(file: Path) -> dict[str, dict[str, str]]:
    """Returns one short sentence of each problem that has one, by its prompt, in a seeded order."""
    generator = random.Random(0)
    rows = {}
    for line in file.read_text(encoding="utf-8").splitlines():
        sentences = SENTENCE.findall(" ".join(json.loads(line)["question"].split()))
        if short := [each for each in sentences if len(each.split()) in WORDS and each.isascii()]:
            sentence = generator.choice(short)
            prompt = " ".join(re.sub(r"[^a-z0-9 ]", "", sentence.lower().replace("-", " ")).split())
            rows[prompt] = {"question": prompt, "answer": sentence, "kind": classify(sentence)}
    return dict(generator.sample(list(rows.items()), len(rows)))


def classify(sentence: str) -> str:
    """Returns what must be restored, beyond the first letter and the last mark."""
    if re.search(r"[^\w ]", sentence[:-1]):
        return "symbols"
    return "names" if re.search("[A-Z]", sentence[1:]) else "plain"


def to_pair(row: dict[str, str]) -> dict[str, str]:
    """Returns a preference for the right sentence over one with only a capital and a full stop, or the wrong mark."""
    naive = f"{row['question'].capitalize()}."
    rejected = naive if naive != row["answer"] else f"{naive[:-1]}?"
    return {"prompt": row["question"], "chosen": row["answer"], "rejected": rejected, "answer": row["answer"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("out", type=Path, help="the folder to write the files in")
    options = parser.parse_args()
    test = dict(list(read_rows(options.gsm8k / "test.jsonl").items())[: ROWS["test"]])
    others = [row for key, row in read_rows(options.gsm8k / "train.jsonl").items() if key not in test]
    remaining = iter(others)
    splits = {name: list(islice(remaining, ROWS[name])) for name in ("train", "val")}
    splits["test"] = list(test.values())
    splits["pairs"] = list(map(to_pair, islice(remaining, ROWS["pairs"])))
    splits["test_pairs"] = list(map(to_pair, splits["test"][: len(test) // 2]))
    options.out.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        with (options.out / f"{name}.jsonl").open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        print(f"{name}.jsonl: {len(rows)} rows")


if __name__ == "__main__":
    main()
