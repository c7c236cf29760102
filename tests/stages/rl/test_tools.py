"""`stage.tools`, classes for TRL, failing and slow environments, and evaluation in an environment."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from harness.core.errors import RunError
from harness.core.user_code import load_named
from harness.storage.run_folder import read_jsonl
from tests.support.episodes import collect_episodes
from tests.support.mocks.rollouts import ScriptedSampler
from tests.support.mocks.vllm_server import serve
from tests.support.runs import REPOSITORY, assert_same_run
from tests.support.tiny.chat_templates import stock_tokenizer
from tests.support.tiny.rows import stage_rows, user, write_jsonl

CODE = """
import asyncio
import sqlite3
import sys
import threading

from harness.api import Environment, StepResult

MEETING = threading.Barrier(3)
SECOND_TURN = threading.Event()


def double(a: int) -> int:
    '''Doubles.

    Args:
        a: A number.
    '''
    if a == 7:
        sys.exit(3)
    if a == 8:
        threading.Event().wait(60)
    if a == 9:
        MEETING.wait(30)
    return 2 * abs(a)


async def halve(a: int) -> float:
    '''Halves.

    Args:
        a: A number.
    '''
    await asyncio.sleep(0)
    return a / 2


def undocumented(a):
    return a


class Counter:
    def reset(self, **columns):
        self.database = sqlite3.connect(":memory:")  # which only the thread that made it may use
        self.total = 0
        return " Count."

    def step(self, a: int) -> int:
        '''Adds to the counter.

        Args:
            a: A number.
        '''
        self.total += self.database.execute("select ?", (a,)).fetchone()[0]
        return self.total

    def get_reward(self):
        return self.total


def inspect_counters(environments, completions, **others):
    return [each.total + len(messages) / 10 for each, messages in zip(environments, completions)]


class Flaky(Environment):
    started = 0

    def reset(self, row, seed):
        self.place = Flaky.started % 4
        Flaky.started += 1
        if self.place == 0:
            raise ConnectionError("no sandbox")
        return super().reset(row, seed)

    async def step(self, message):
        if self.place == 1:
            await asyncio.sleep(60)
        return StepResult(reward=10 + self.place, done=True)


class Uneven(Environment):
    '''The first turn of one episode lasts until the other episode has taken its second.'''

    started = 0

    def reset(self, row, seed):
        self.is_slow = Uneven.started == 0
        Uneven.started += 1
        self.turns = 0
        return super().reset(row, seed)

    def step(self, message):
        self.turns += 1
        if self.is_slow:
            return StepResult(reward=SECOND_TURN.wait(30), done=True)
        if self.turns == 2:
            SECOND_TURN.set()
        return StepResult([{"role": "user", "content": "Again."}], reward=0.5)
"""
GAME = f"{REPOSITORY}/examples/agents/guess_the_number.py:GuessTheNumber"
CALLS = {
    "qwen3": "<think>\nHm.\n</think>\n\n<tool_call>\n"
    '{"name": "NAME", "arguments": {"a": VALUE}}\n</tool_call><|im_end|>',
    "llama3_1": '{"name": "NAME", "parameters": {"a": VALUE}}<|eot_id|>',
    "gptoss": ' to=functions.NAME<|channel|>commentary json<|message|>{"a": VALUE}<|call|>',
    "glm4moe": "\n<think>Hm.</think>\n<tool_call>NAME\n<arg_key>a</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>"
    "<|observation|>",
}
ANSWERS = {
    "qwen3": "42<|im_end|>",
    "llama3_1": "42<|eot_id|>",
    "gptoss": "<|channel|>final<|message|>42<|return|>",
    "glm4moe": "\n<think></think>\n42<|user|>",
}
SMALL = ("stage=grpo", "stage.max_new_tokens=3", "train.batch_size=1", "train.max_steps=1", "data.eval_fraction=0")


def name_code(name):
    """A comment makes it a module of its own, with its own state, in each test."""
    Path("agent.py").write_text(f"{CODE}\n# {Path.cwd()}\n")
    return f"{Path('agent.py').absolute()}:{name}"


def call(template, name="double", value=21):
    return CALLS[template].replace("NAME", name).replace("VALUE", str(value))


def play(template, *turns, name=None, tools=("double", "halve"), **options):
    tokenizer = stock_tokenizer(template)
    sampler = ScriptedSampler(*(tokenizer.encode(text, add_special_tokens=False) for text in turns))
    options = {"max_turns": len(turns), "tools": tuple(map(name_code, tools)), **options}
    return tokenizer, collect_episodes(tokenizer, sampler, name and name_code(name), **options)


@pytest.mark.parametrize("template", CALLS)
def test_each_prompt_is_the_templates_own_and_only_the_sampled_tokens_are_trained(template):
    turns = (call(template), call(template, "halve", 84), ANSWERS[template])
    tokenizer, batch = play(template, *turns)
    (trajectory,) = batch.trajectories
    schemas = [get_json_schema(load_named("", name_code(name))) for name in ("double", "halve")]
    history = [user("Double 21.")]
    reasoning = {"reasoning_content": "Hm."} if "Hm." in turns[0] else {}
    for turn, (name, a, result) in zip(
        trajectory.turns, [("double", 21, "42"), ("halve", 84, "42.0"), ("", 0, "")], strict=True
    ):
        expected = tokenizer.apply_chat_template(history, schemas, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(turn.prompt_ids.tolist()) == re.sub(r"\d{4}-\d\d-\d\d", "2024-07-26", expected)
        calls = [{"type": "function", "function": {"name": name, "arguments": {"a": a}}}]
        history += [{"role": "assistant", "content": "", "tool_calls": calls, **reasoning}]
        history += [{"role": "tool", "name": name, "content": result}]
    supervised = [tokenizer.decode(each.ids[each.supervised].tolist()) for each in trajectory.sequences]
    assert supervised == ["".join(turns)]
    assert trajectory.turns[-1].message["content"] == "42" and not trajectory.is_truncated


@pytest.mark.parametrize("template", CALLS)
@pytest.mark.parametrize("mistake", ["unknown", "exception", "exit", "malformed"])
def test_the_models_mistake_is_shown_to_it(template, mistake):
    text, shown = {
        "unknown": (call(template, "triple"), "Error: there is no tool triple. The tools are: double, halve."),
        "exception": (call(template, value="[1]"), "Error: TypeError: bad operand type"),
        "exit": (call(template, value=7), "Error: RuntimeError: it raised SystemExit(3)"),
        "malformed": (call(template, value="{{").replace("</arg_value>", ""), "could not be parsed"),
    }[mistake]
    tokenizer, batch = play(template, text, ANSWERS[template])
    assert shown in tokenizer.decode(batch.trajectories[0].turns[1].prompt_ids.tolist())


@pytest.mark.parametrize("template", ["qwen3", "glm4moe"])  # under the others, a call ends its turn
def test_two_calls_in_a_turn_are_both_answered(template):
    first = call(template, value=100).rpartition("<|")[0]
    second = call(template, value=200).rpartition("</think>")[2]
    tokenizer, batch = play(template, first + second, ANSWERS[template])
    (trajectory,) = batch.trajectories
    results = [message["content"] for message in trajectory.messages if message["role"] == "tool"]
    assert results == ["200", "400"] and "400" in tokenizer.decode(trajectory.turns[1].prompt_ids.tolist())


@pytest.mark.slow
@given(st.sampled_from(list(CALLS)), st.data())
def test_whatever_the_model_writes_every_turn_is_trained_in_its_context(template, data):
    whole = call(template)
    start, end = sorted(data.draw(st.integers(0, len(whole))) for _ in range(2))
    noise = data.draw(st.sampled_from(["", "<think>", "</think>", "\\ud800", "<image>", "<|channel|>", whole[:-12]]))
    _, batch = play(template, whole[:start] + noise + whole[end:] + " ", whole, ANSWERS[template])
    (trajectory,) = batch.trajectories
    contexts = [
        each.ids[: index + 1].tolist() for each in trajectory.sequences for index in each.supervised.nonzero()[0]
    ]
    sampled = [
        [*turn.prompt_ids, *turn.ids[: index + 1]] for turn in trajectory.turns for index in range(len(turn.ids))
    ]
    assert contexts == sampled


def test_blocking_tools_of_different_episodes_overlap():
    _, batch = play("qwen3", call("qwen3", value=9), ANSWERS["qwen3"], n=3)
    assert [trajectory.messages[1]["content"] for trajectory in batch.trajectories] == ["18"] * 3


def test_a_tool_that_hangs_fails_its_episode():
    with pytest.raises(RunError, match=r"A tool call failed at step 1: it took more than stage\.max_seconds=0\.1"):
        play("qwen3", call("qwen3", value=8), ANSWERS["qwen3"], max_seconds=0.1)


@pytest.mark.slow
def test_with_a_server_an_episode_does_not_wait_for_anothers_slow_environment(harness, models):
    with serve(models()) as server:
        environment = (f"stage.environment={name_code('Uneven')}", "stage.max_turns=2", "stage.group_size=2")
        assert harness.train(*SMALL, *environment, *server.keys).column("train/reward") == [1]


def test_a_class_for_trl_works_as_it_is():
    turns = (call("qwen3", "step", 2), call("qwen3", "step", 3), ANSWERS["qwen3"])
    _, batch = play("qwen3", *turns, name="Counter", tools=(), n=2, rewards=[name_code("inspect_counters")])
    assert len(batch.trajectories) == 2
    for trajectory in batch.trajectories:
        assert trajectory.opening == [user("Double 21. Count.")]
        assert [message["content"] for message in trajectory.messages[1::2]] == ["2", "5"]
        assert (trajectory.environment_reward, trajectory.rewards) == (5, {"inspect_counters": 5.5})


@pytest.mark.slow
def test_an_episode_that_crashes_or_times_out_leaves_the_baseline_and_the_loss(harness):
    environment = (f"stage.environment={name_code('Flaky')}", "stage.max_seconds=2", "stage.group_size=4")
    loop = harness.loop(*SMALL, *environment, "stage.advantage=unscaled")
    accumulator = loop.services.begin("train", 1)
    (update,) = loop.stage.updates(loop.batches.at(1))
    assert {value for example in update.examples for value in example.fields["advantages"]} == {-0.5, 0.5}
    assert sum(len(example.sequences) for example in update.examples) == 2
    means = accumulator.means(loop.executor.ranks)
    assert (means["failed"], means["reward"]) == (0.5, 12.5)


@pytest.mark.slow
def test_the_game_trains_evaluates_and_resumes_and_its_transcripts_are_kept(harness):
    job = (
        "stage=grpo", f"stage.environment={GAME}", "stage.max_new_tokens=3", "stage.group_size=2", "train.batch_size=2",
        "train.max_steps=2", "train.save_every=1", "train.keep_checkpoints=null", "stage.rewards=length",
        f"data.path={stage_rows('grpo', 8)}", "data.eval_fraction=0.25", "eval.metrics=environment",
        "eval.max_new_tokens=3",
    )  # fmt: skip
    run = harness.train(*job)
    assert_same_run(harness.train(*job, f"run.resume={run.checkpoint(1)}"), run)
    predictions = read_jsonl(run.predictions_file("eval", 2))
    assert run.column("eval/environment")[-1] == sum(each["scores"]["environment"] for each in predictions) / 2
    assert run.column("eval/episodes/turns")[-1] == sum(len(each["messages"]) / 2 for each in predictions) / 2
    for line in (*predictions, *read_jsonl(run.samples_file)):
        assert line["messages"][0]["content"].startswith("I have chosen") and len(line["messages"]) % 2 == 0
    single_turn = harness.train(*job, "eval.metrics=length", "eval.in_stage_environment=false")
    assert "messages" not in read_jsonl(single_turn.predictions_file("eval", 2))[0]


@pytest.mark.slow
def test_any_run_is_evaluated_in_an_environment_and_reported(harness):
    run = harness.train("train.max_steps=1", "data.eval_fraction=0")
    rows = write_jsonl("games.jsonl", [{"prompt": f"Game {number}", "completion": "8"} for number in range(3)])
    result = harness.command(
        "eval", run.path, f"data.test_path={rows}", f"eval.environment={GAME}", "eval.max_new_tokens=3"
    )
    assert result.status == 0, result.err
    assert run.record["metrics"]["test/episodes/guesses"] == run.record["metrics"]["test/episodes/turns"]
    assert "test/environment" in harness.command("report", run.path).out


def test_the_calculator_runs_no_code():
    calculate = load_named("", f"{REPOSITORY}/examples/agents/calculator.py:calculate")
    assert [calculate(9876, "*", 543), calculate("7", "/", 2)] == ["5362668", "3.5"]
    with pytest.raises(ValueError, match="could not convert"):
        calculate("__import__('os').getpid()", "+", 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stage.tools=agent.py:double", "would drop the tool definitions"),
        ("stage.tools=agent.py:undocumented", "Give it type hints"),
        ("stage.tools=agent.py", "must name a function"),
        ("stage.tools=[agent.py:double,agent.py:double]", "Two tools are named double"),
        ("stage.tools=agent.py:double stage.environment=agent.py:Flaky", "Remove stage.tools"),
        ("stage.rewards=environment", "stage.environment is not set"),
        ("eval.metrics=environment", "Set eval.environment"),
        ("eval.tools=agent.py:double", "needs eval.metrics"),
        ("eval.max_turns=2", "applies to eval.environment or eval.tools"),
    ],
)
def test_mistakes(harness, overrides, message):
    name_code("double")
    assert message in harness.refusal(*SMALL, *overrides.split())
