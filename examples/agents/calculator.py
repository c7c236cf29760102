"""A calculator for the model to call. It takes an operation and two numbers, so no code that the model wrote is run.

harness train stage=grpo stage.tools=examples/agents/calculator.py:calculate model.chat_template=plain
"""

import operator

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: float, op: str, b: float) -> str:
    """Computes a op b.

    Args:
        a: A number.
        op: One of + - * /
        b: A number.
    """
    if op not in OPERATIONS:
        raise ValueError("op must be one of + - * /")  # the model is shown this, and can try again
    return f"{OPERATIONS[op](float(a), float(b)):.15g}"
