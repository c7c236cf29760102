"""A small game. The model guesses a number, and is told after each guess whether the number is higher or lower.

harness train stage=grpo stage.environment=examples/agents/guess_the_number.py:GuessTheNumber
"""

import random
import re

from harness.api import Environment, StepResult

HIGHEST = 15
GUESSES = 4  # which is just enough for a binary search


class GuessTheNumber(Environment):
    def reset(self, row, seed):
        # The game needs nothing of the row. All episodes of a group get the same seed, and so the same number.
        self.number = random.Random(seed).randint(1, HIGHEST)
        self.guesses = 0
        rules = f"I have chosen a number from 1 to {HIGHEST}. You have {GUESSES} guesses. Reply with one number."
        return [{"role": "user", "content": rules}], []

    def step(self, message):
        self.guesses += 1
        numbers = re.findall(r"\b\d{1,9}\b", message["content"])
        guess = int(numbers[0]) if len(numbers) == 1 else None
        has_won = guess == self.number
        if has_won or self.guesses == GUESSES:
            return StepResult(reward=float(has_won), done=True, metrics={"guesses": self.guesses})
        if guess is None:
            return StepResult([{"role": "user", "content": "Reply with one number."}])
        return StepResult([{"role": "user", "content": "Higher." if self.number > guess else "Lower."}])
