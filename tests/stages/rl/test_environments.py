"""Trajectories of several turns: their tokens under real chat templates, their limits, and mistakes."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.episodes import collect_episodes
from tests.support.mocks.rollouts import FakeSampler, ScriptedSampler
from tests.support.tiny.chat_templates import stock_tokenizer
from tests.support.tiny.language_models import make_tokenizer
from tests.support.tiny.rows import user, write_jsonl

ENVIRONMENTS = """
import asyncio
import json

from harness.api import Environment, StepResult

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "double", "description": "Doubles.", "parameters": PARAMETERS}}


class Endless(Environment):
    def step(self, message):
        return StepResult([{"role": "user", "content": "Again."}], reward=1, metrics={"size": len(message["content"])})


class Doubler(Environment):
    def reset(self, row, seed):
        return row["prompt"], [TOOL]

    def step(self, message):
        if not message["tool_calls"]:
            return StepResult(reward=float(message["content"] == "42"), done=True)
        result = 2 * message["tool_calls"][0]["function"]["arguments"]["a"]
        return StepResult([{"role": "tool", "name": "double", "content": str(result)}])


class Meeting:
    '''Its step returns only once the steps of two episodes are both running.'''

    barrier = asyncio.Barrier(2)

    async def reset(self, row, seed):
        self.seed = seed
        return [{"role": "user", "content": f"Guess {seed}."}], []

    async def step(self, message):
        await asyncio.wait_for(self.barrier.wait(), 30)
        return [], self.seed, True, {}

    async def close(self):
        with open("closed.jsonl", "a") as file:
            print(json.dumps(self.seed), file=file)


class Faulty(Environment):
    def reset(self, row, seed):
        self.fault = row["fault"]
        return super().reset(row, seed)

    def step(self, message):
        return eval(self.fault)

    def close(self):
        open("closed", "w").close()
"""
SMALL = ("stage=grpo", "stage.group_size=2", "stage.max_new_tokens=3", "train.batch_size=1", "train.max_steps=1")


def name_environment(name):
    Path("environments.py").write_text(ENVIRONMENTS)
    return f"{Path('environments.py').absolute()}:{name}"


def collect(tokenizer, environment, sampler, **options):
    return collect_episodes(tokenizer, sampler, name_environment(environment), **options).trajectories


def spell(tokenizer, text, stop=""):
    """Returns a token for each character, which is not what encoding the text gives, and then the stop token."""
    return [token for piece in (*text, stop) for token in tokenizer.encode(piece, add_special_tokens=False)]


def show_mask(tokenizer, sequence):
    """Returns the text of a sequence, with each stretch of supervised tokens in double brackets."""
    pieces = np.split(sequence.ids, np.flatnonzero(np.diff(sequence.supervised)) + 1)
    texts = [tokenizer.decode(piece.tolist()) for piece in pieces]
    return "".join(f"[[{text}]]" if index % 2 else text for index, text in enumerate(texts))


@pytest.mark.parametrize("stop", ["<|im_end|>", ""])
def test_turns_join_with_the_sampled_ids_and_a_stop_token_that_was_not_sampled_is_not_trained(stop):
    tokenizer = make_tokenizer()
    turn = spell(tokenizer, "the answer", stop)
    assert turn != tokenizer.encode(f"the answer{stop}")
    (trajectory,) = collect(tokenizer, "Endless", ScriptedSampler(turn))
    (sequence,) = trajectory.sequences
    assert show_mask(tokenizer, sequence) == (
        f"<|im_start|>user\nDouble 21.<|im_end|>\n<|im_start|>assistant\n[[the answer{stop}]]"
        f"{'' if stop else '<|im_end|>'}\n<|im_start|>user\nAgain.<|im_end|>\n"
        f"<|im_start|>assistant\n[[the answer{stop}]]"
    )
    assert sequence.ids[sequence.supervised].tolist() == trajectory.completion_ids == turn * 2
    assert (trajectory.length, trajectory.environment_reward) == (2 * len(turn), 2)


@pytest.mark.parametrize(
    ("template", "call", "answer", "sequences"),
    [
        (
            "qwen3",
            "<think>\nUse it.\n</think>\n\n"
            '<tool_call>\n{"name": "double", "arguments": {"a": 21}}\n</tool_call><|im_end|>',
            "42<|im_end|>",
            1,
        ),
        ("llama3_1", '{"name": "double", "parameters": {"a": 21}}<|eot_id|>', "42<|eot_id|>", 1),
        ("llama3_1", '{"name":"double","parameters":{"a":21}}<|eot_id|>', "42<|eot_id|>", 2),  # it is reformatted
        (
            "glm4moe",
            "\n<think></think>\n<tool_call>double\n<arg_key>a</arg_key>\n<arg_value>21</arg_value>\n</tool_call>"
            "<|observation|>",
            "42<|user|>",
            1,
        ),
    ],
)
def test_a_tool_call_is_answered_in_the_templates_own_text(template, call, answer, sequences):
    tokenizer = stock_tokenizer(template)
    sampler = ScriptedSampler(*(tokenizer.encode(text, add_special_tokens=False) for text in (call, answer)))
    (trajectory,) = collect(tokenizer, "Doubler", sampler)
    exec(ENVIRONMENTS, environments := {})
    history = [user("Double 21."), trajectory.turns[0].message, {"role": "tool", "name": "double", "content": "42"}]
    expected = tokenizer.apply_chat_template(
        history, [environments["TOOL"]], add_generation_prompt=True, tokenize=False
    )
    assert tokenizer.decode(sampler.calls[1][0].prompt_ids.tolist()) == expected
    supervised = [tokenizer.decode(each.ids[each.supervised].tolist()) for each in trajectory.sequences]
    assert supervised == ([call + answer] if sequences == 1 else [call, answer])
    assert (trajectory.environment_reward, trajectory.is_truncated) == (1, False)


def test_a_template_that_drops_earlier_reasoning_starts_a_new_sequence():
    tokenizer = stock_tokenizer("qwen3")
    turn = "<think>\nHm.\n</think>\n\nYes.<|im_end|>"
    (trajectory,) = collect(tokenizer, "Endless", ScriptedSampler(tokenizer.encode(turn)))
    opening = "<|im_start|>user\nDouble 21.<|im_end|>\n<|im_start|>assistant\n"
    assert [show_mask(tokenizer, sequence) for sequence in trajectory.sequences] == [
        f"{opening}[[{turn}]]",
        f"{opening}Yes.<|im_end|>\n<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n[[{turn}]]",
    ]


def test_the_limits_on_turns_and_tokens_end_an_episode():
    tokenizer = make_tokenizer()
    turn = spell(tokenizer, "abcd", "<|im_end|>")
    (whole,) = collect(tokenizer, "Endless", ScriptedSampler(turn), max_turns=3)
    assert (len(whole.turns), whole.reached_limit, whole.is_truncated) == (3, True, True)
    before_second_turn = len(whole.turns[1].prompt_ids) - len(whole.turns[0].prompt_ids)
    for max_tokens, lengths in ((before_second_turn, [5]), (before_second_turn + 2, [5, 2])):
        (cut,) = collect(tokenizer, "Endless", ScriptedSampler(turn), max_turns=3, max_tokens=max_tokens)
        assert [len(each.ids) for each in cut.turns] == lengths and cut.reached_limit


def test_every_turn_has_its_own_random_numbers_whatever_else_is_in_the_batch():
    def sample_turns(rows):
        trajectories = collect(make_tokenizer(), "Endless", FakeSampler(), rows=rows, n=3, max_new_tokens=30)
        return [tuple(turn.ids.tolist()) for trajectory in trajectories for turn in trajectory.turns]

    turns = sample_turns(rows=2)
    assert len(set(turns)) == len(turns) == 12
    assert sample_turns(rows=1) == turns[:6]


def test_async_environments_run_concurrently_and_a_group_shares_its_seed():
    sampler = ScriptedSampler([5])
    trajectories = collect(make_tokenizer(), "Meeting", sampler, rows=2, n=2)
    seeds = [trajectory.environment_reward for trajectory in trajectories]
    assert [trajectory.group for trajectory in trajectories] == [0, 0, 1, 1]
    assert seeds[0] == seeds[1] != seeds[2] == seeds[3]
    assert [request.n for request in sampler.calls[0]] == [2, 2]
    assert list(map(json.loads, Path("closed.jsonl").read_text().split())) == seeds


def test_the_environments_reward_is_added_to_the_others_and_its_metrics_are_logged(harness):
    environment = f"stage.environment={name_environment('Endless')}"
    run = harness.train(*SMALL, environment, "stage.max_turns=2", "stage.rewards=length", "data.eval_fraction=0")
    line = run.read_metrics()[-1]
    assert [line[f"train/{name}"] for name in ("turns", "rewards/environment", "cut_off")] == [2, 2, 1]
    assert line["train/reward"] == pytest.approx(2 - line["train/reply_length"] / 3)
    assert line["train/environment/size"] > 0 and "environments.py" in json.dumps(run.record)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("1.0", "must return a StepResult, not float"),
        ("StepResult(reward=1)", "must return messages, or done=True"),
        ("StepResult(reward=float('nan'), done=True)", "the reward is not finite"),
    ],
)
def test_a_faulty_environment_fails_the_run_clearly_and_is_closed(harness, fault, message):
    rows = write_jsonl("rows.jsonl", [{"prompt": "Go.", "fault": fault}])
    environment = f"stage.environment={name_environment('Faulty')}"
    harness.train(*SMALL, environment, f"data.path={rows}", "data.eval_fraction=0", status=1)
    assert "Faulty.step failed at step 1" in harness.last.err and message in harness.last.err
    assert "Traceback" not in harness.last.err and Path("closed").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stage.max_turns=3", "applies to stage.environment"),
        ("stage.environment=environments.py", "must name a class"),
        ("stage.environment=environments.py:Endles", "Did you mean Endless?"),
        ("stage.environment=environments.py:StepResult", "has no `reset` and `step`"),
        ("stage.environment=environments.py:Endless stage.max_trajectory_tokens=2", "more than all turns together"),
        ("stage.environment=environments.py:Endless data.system_prompt=Hello", "such as data.system_prompt"),
        ("stage.environment=environments.py:Meeting stage.max_trajectory_tokens=3 data.path=a.jsonl", "leaves none"),
    ],
)
def test_mistakes(harness, overrides, message):
    name_environment("Endless")
    write_jsonl("a.jsonl", [{"prompt": "a"}])
    assert message in harness.refusal(*SMALL, *overrides.split())
