"""Writes questions whose numbers are too large for a small model, which must call the calculator to answer them.

python examples/agents/write_arithmetic.py arithmetic

The demonstrations show how to call the tool, on questions in symbols. The prompts ask in words, which the model must
learn to translate into calls from the reward alone.
"""

import argparse
import json
import random
from pathlib import Path

from calculator import calculate
from transformers.utils import get_json_schema

IN_SYMBOLS = [(op, f"What is {{a}} {op} {{b}}?") for op in "+-*/"]
IN_WORDS = [
    ("+", "A town has {a} people, and {b} more move in. How many live there now?"),
    ("-", "A shop had {a} pens and sold {b}. How many are left?"),
    ("*", "There are {a} boxes with {b} nails each. How many nails are there?"),
    ("/", "{a} coins are shared equally by {b} people. How many does each get?"),
]
ROWS = {"demonstrations": 160, "train": 800, "test": 60}


def draw_question(op, wording, generator):
    """Returns a question, and the arguments of the call that answers it."""
    a = generator.randint(1000, 9999)
    b = generator.randint(100, 999)
    arguments = {"a": a * b if op == "/" else a, "op": op, "b": b}
    return wording.format(**arguments), arguments


def to_prompt(question, arguments):
    return {"prompt": question, "answer": calculate(**arguments)}


def to_demonstration(question, arguments):
    result = calculate(**arguments)
    call = {"type": "function", "function": {"name": "calculate", "arguments": arguments}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": result},
        {"role": "assistant", "content": result},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def main():
    parser = argparse.ArgumentParser(description="Write the data of the calculator task.")
    parser.add_argument("out", type=Path, help="the folder to write the files in")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    for name, count in ROWS.items():
        wordings, to_row = (IN_SYMBOLS, to_demonstration) if name == "demonstrations" else (IN_WORDS, to_prompt)
        rows = [to_row(*draw_question(*wordings[index % len(wordings)], generator)) for index in range(count)]
        with (folder / f"{name}.jsonl").open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        print(f"{name}.jsonl: {count} rows")


if __name__ == "__main__":
    main()
