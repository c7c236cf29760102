"""Parsing completions, tested on what real chat templates write."""

import functools
import re
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.data.chat.renderer import Renderer
from harness.data.chat.template import ChatTemplate
from harness.data.chat.templates.selection import choose_template
from harness.data.completions.parser import Completion, CompletionParser
from harness.data.rows import BadRowError
from harness.data.schemas.records import Conversation
from tests.support.tiny.chat_templates import STOCK_TEMPLATES, stock_tokenizer
from tests.support.tiny.language_models import make_tokenizer

ONE_OF_EACH_NOTATION = [
    "plain", "qwen3", "qwen3_6", "glm4moe", "gemma4_v5", "gptoss", "deepseekv3_v2", "deepseekv4_1_flash", "llama3_1",
    "mistral_medium_3_5", "muse_spark", "inkling",
]  # fmt: skip
QUESTION = {"role": "user", "content": "What now?"}
ARGUMENTS = {"city": "São Paulo, BR", "code": "007", "days": 3, "exact": True, "more": {"at": [1.5, "x"]}}
TYPES = {"city": "string", "code": "string", "days": "integer", "exact": "boolean", "more": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": "A."} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": SCHEMA}}
    for name in ("get_weather", "now")
]
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


class Family:
    """A template with its tokenizer and its parser."""

    def __init__(self, name):
        self.tokenizer = make_tokenizer() if name in ("plain", "chatml") else stock_tokenizer(name)
        choose_template(self.tokenizer, "plain" if name == "plain" else None)
        self.template = ChatTemplate(self.tokenizer)
        self.parser = CompletionParser(self.tokenizer)
        self.prompt = self.template.render([QUESTION], add_generation_prompt=True)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def parse(self, text):
        return self.parser.parse(self.encode(self.prompt), self.encode(text), TOOLS)

    def written(self, completion):
        """Returns the prompt and the completion that the template makes of the parts, or None if it refuses them."""
        try:
            whole = self.template.render([QUESTION, completion.as_message()], TOOLS if completion.tool_calls else ())
        except BadRowError:
            return None
        whole = whole.rpartition(QUESTION["content"])[2]
        whole = whole.removesuffix("<|start_header_id|>assistant<|end_header_id|>\n\n")  # one template always ends so
        prompt = self.prompt.rpartition(QUESTION["content"])[2]
        while not whole.startswith(prompt):  # the turn lacks a block that the generation prompt opens
            prompt = re.sub(rf"(?s)({TAG}|.)\Z", "", prompt)
        text = whole.removeprefix(prompt)
        # Generation stops at the last tag, unless the template leaves the end token to the next turn.
        has_end_token = not self.template.render([QUESTION, {"role": "assistant", "content": "Z"}]).endswith("Z")
        return prompt, re.sub(rf"({TAG})\s*\Z", "", text) if has_end_token else text


family = functools.cache(Family)


def check_round_trip(name, completion):
    """Each part that the template writes must come back. Returns whether the template wrote them all."""
    written = family(name).written(completion)
    if written is None:
        return False
    prompt, text = written
    parsed = family(name).parser.parse(family(name).encode(prompt), family(name).encode(text), TOOLS)
    expected = Completion(
        completion.content if completion.content in text else "",
        completion.reasoning if completion.reasoning in text else "",
        [each for each in completion.tool_calls if each["function"]["name"] in text],
    )
    assert replace(parsed, content=parsed.content.strip()) == expected and not parsed.has_malformed_call, text
    return expected == completion


@pytest.mark.parametrize("name", ["plain", *STOCK_TEMPLATES])
def test_what_a_stock_template_writes_is_parsed_back(name):
    calls = [call("get_weather", ARGUMENTS), call("now", {})]
    assert check_round_trip(name, Completion("It is 51.\n\nBye."))
    check_round_trip(name, Completion("It is 51.", "Add 30\nand 21."))
    check_round_trip(name, Completion("", "", calls[:1]))
    check_round_trip(name, Completion("", "Ask the tool.", calls[1:]))
    check_round_trip(name, Completion("", "", calls))
    if name != "gptoss":  # which writes such content as reasoning
        check_round_trip(name, Completion("Let me look.", "", calls[:1]))


@pytest.mark.parametrize("name", ["plain", "qwen3", "qwen3_5_think", "deepseek_r1_distill", "gemma4", "gptoss", "glm5"])
def test_what_training_teaches_is_parsed_back(name):
    """Some of these templates drop the reasoning of a turn, which training then writes itself."""
    renderer = Renderer(family(name).tokenizer, 4096)
    conversation = Conversation([QUESTION], ())
    for completion in (Completion("51"), Completion("51", "Add 30 and 21.")):
        ((ids, supervised),) = renderer.conversation(conversation, [completion.as_message()], "last_completion")
        prompt = renderer.prompt_ids(conversation).tolist()
        assert family(name).parser.parse(prompt, ids[supervised][:-1].tolist()) == completion


WORDS = st.text("ab7é中 \n\t.,:=\"'\\{}[]()$", max_size=12).map(lambda text: f"x{text}y")
VALUES = st.recursive(
    st.one_of(WORDS, st.integers(), st.booleans(), st.floats(-1e6, 1e6)),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("abc"), values, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("name", ONE_OF_EACH_NOTATION)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(["a", "b_c", "d"]), VALUES), WORDS, WORDS)
def test_any_text_and_any_arguments_are_parsed_back(name, arguments, content, reasoning):
    assert check_round_trip(name, Completion("", "", [call("now", arguments)]))
    check_round_trip(name, Completion(f"C{content}", f"R{reasoning}"))


@pytest.mark.parametrize("name", [*ONE_OF_EACH_NOTATION, "lfm2_2_5"])
def test_what_is_shown_of_an_unfinished_completion_is_never_taken_back(name):
    for completion in (Completion("It is 中.", "Add é."), Completion("", "Ask.", [call("now", {"days": 1})])):
        prompt, ids = map(family(name).encode, family(name).written(completion))
        whole = family(name).parser.parse(prompt, ids)
        for length in range(len(ids)):
            partial = family(name).parser.parse(prompt, ids[:length], is_partial=True)
            assert whole.content.startswith(partial.content.rstrip())
            assert whole.reasoning.startswith(partial.reasoning)


HARMONY_CALL = "<|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("deepseek_r1_distill", "Add 7.\n</think>\n\n51", Completion("51", "Add 7.")),
        ("deepseek_r1_distill", "It may be 51", Completion("", "It may be 51")),
        ("deepseek_r1_distill", "<think>\nAdd.</think>51", Completion("51", "Add.")),
        ("qwen3_5_think", "It may be 51", Completion("", "It may be 51")),
        ("qwen3_5_nothink", "51</think> or 52", Completion("51</think> or 52")),
        ("qwen3", "<think>\nIt may be 51", Completion("", "It may be 51")),
        ("qwen3", '<think><tool_call>{"name": "now", "arguments": {}}</tool_call></think>51',
         Completion("51", '<tool_call>{"name": "now", "arguments": {}}</tool_call>')),
        ("qwen3", '<tool_call>{"arguments":{},"name":"now"}</tool_call>', Completion("", "", [call("now", {})])),
        ("qwen3", '<tool_call>\n{"name": "now", "argu', Completion('<tool_call>\n{"name": "now", "argu')),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n  x = 1\n\n</parameter>\n<parameter=b>\n2024-05-01\n"
         "</parameter></function></tool_call>", Completion("", "", [call("f", {"a": "  x = 1\n", "b": "2024-05-01"})])),
        ("qwen3_coder", "<tool_call>\n<function=now>\n<parameter=code>\n12\n</parameter>\n</function>\n</tool_call>",
         Completion("", "", [call("now", {"code": "12"})])),
        ("chatml", "<think>Add.</think> 51<|im_start|>", Completion("51", "Add.")),
        ("chatml", "Add.</think>51", Completion("51", "Add.")),
        ("chatml", " Write <think> and </think>. ", Completion(" Write <think> and </think>. ")),
        ("gemma4", "<|channel>thought\nAdd.<channel|>51", Completion("51", "Add.")),
        ("gemma4", "<|channel>thought\nIt may be 51", Completion("", "It may be 51")),
        ("gemma4_v10", "51", Completion("51")),
        ("gptoss", "<|channel|>analysis<|message|>It may be 51", Completion("", "It may be 51")),
        ("gptoss", "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>fin", Completion("", "Add.")),
        ("gptoss", f"<|channel|>analysis<|message|>Ask.<|end|>{HARMONY_CALL}",
         Completion("", "Ask.", [call("now", {})])),
        ("gptoss", f"<|channel|>commentary<|message|>Wait.<|end|>{HARMONY_CALL}",
         Completion("Wait.", "", [call("now", {})])),
        ("llama3_1", '<|python_tag|>{"name": "now", "parameters": {}}', Completion("", "", [call("now", {})])),
        ("llama3_1", '{"name": "Ada", "age": 36}', Completion('{"name": "Ada", "age": 36}')),
        ("plain", '<tool_call>{"name": "f", "arguments": {"a": NaN}}',
         Completion('<tool_call>{"name": "f", "arguments": {"a": NaN}}')),
    ],
)  # fmt: skip
def test_what_models_write_and_templates_do_not(name, text, expected):
    assert family(name).parse(text) == expected


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "gptoss", "gemma4"])
def test_a_reference_answer_is_parsed_whatever_the_prompt_opens(name):
    assert family(name).parser.parse_text("51") == Completion("51")
    assert family(name).parser.parse_text("<think>Add 7.</think>\n\n51") == Completion("51", "Add 7.")


@pytest.mark.parametrize("name", [*ONE_OF_EACH_NOTATION, "lfm2_2_5"])
def test_a_degenerate_completion_is_parsed_quickly(name):
    _, text = family(name).written(Completion("", "", [call("get_weather", ARGUMENTS)]))
    opening = text[: text.index("city")]
    started = time.process_time()
    for degenerate in (opening * 2000, opening + " " * 10**5, text.replace("[1.5", "[" * 10**4), "\n" * 10**5):
        assert not family(name).parser.parse_text(degenerate).tool_calls[1:]
    assert time.process_time() - started < 2
