"""The commands of the manual run, on tiny models, and print what their pages show.

tests/support/manual.py describes the conventions of a page.
"""

import csv
import io
import json
import re
import shlex
import shutil
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import yaml

from harness.cli.main import main
from harness.sweeps.launchers import slurm
from harness.sweeps.launchers.worker import run_task
from tests.support.manual import find_missing_lines, read_fences
from tests.support.runs import REPOSITORY, tiny
from tests.support.sweeps import mock_slurm_commands
from tests.support.tiny import embedding, language_models, lm_eval_tasks, rows, vision

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
PAGES.remove(REPOSITORY / "docs" / "benchmarks.md")  # its commands measure real models
DEFAULT_SUITE_PAGES = ("fine-tune.md", "sft-then-dpo.md", "grpo.md", "README.md")
"""The pages that the default suite runs. `--full` runs all."""

COMMAND = re.compile(
    r"(?:(?P<input>(?:echo|printf|cat) [^|]*)\| )?(?P<variables>(?:[A-Z_]+=\S+ )*)harness (?P<words>.*)"
)
FILE_PROGRAMS = ("cat", "cp", "cut", "echo", "grep", "head", "ls", "mkdir", "printf", "sed", "tail", "wc")
"""The other programs that are run. Any other line, such as `pip install`, is skipped."""
COMPOSING_COMMANDS = ("train", "sweep", "compare", "preview", "plan", "verify")
SHORT = ("train.max_steps=1", "train.batch_size=2", "data.max_examples=4")
NEW_TOKENS = {
    "stage.on_policy": "stage",
    "stage=grpo": "stage",
    "stage=gspo": "stage",
    "stage=ppo": "stage",
    "eval.metrics": "eval",
    "shakespeare": "eval",
}
EARLIER_RUNS = {
    "runs/mine": ("train", "data.path=mine.jsonl"),
    "runs/sft": ("train",),
    "runs/rm": ("train", "stage=rm"),
    "runs/methods": ("sweep", "methods", "--arm", "lora", "seed=0", "optimizer.lr=0.001"),
    "runs/lora_vs_full": ("sweep", "lora_vs_full", "seed=0", "optimizer.lr=0.001"),
}
"""The runs that a page may name without training them, and the commands that make them."""
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SYSTEM_TURN = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n{% endif %}"
)
"""What the default model's chat template adds to ChatML. `harness preview` shows it."""


def write_files():
    """Writes the files that a page may name without making them."""
    sums = [{"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(30)]
    made = {"train": sums[:20], "val": sums[20:23], "test": sums[23:26], "sums": sums, "mine": sums}
    for name, content in (made | {"pairs": rows.pairs(8), "prompts": rows.prompts(8)}).items():
        rows.write_jsonl(f"{name}.jsonl", content)
        rows.write_jsonl(f"short/{name}.jsonl", content)
    for split, name in (("train", "train"), ("validation", "val"), ("test", "test")):
        rows.write_jsonl(f"my_folder/{split}.jsonl", made[name])
    with Path("pairs.csv").open("w") as file:
        csv.writer(file).writerows(
            [("anchor", "positive"), *(row.values() for row in embedding.make_rows("pairs", 30))]
        )
    Path("input.txt").write_text((REPOSITORY / "LICENSE").read_text() + "ROMEO:\n")
    images = list(vision.draw_captioned_images(10))
    shutil.copy(images[0][0], "photo.jpg")
    Path("captions.json").write_text(json.dumps([{"image": name, "caption": text} for name, text in images]))
    chats = [{"image": name, "prompt": "What is it?", "completion": text} for name, text in images]
    Path("chats.json").write_text(json.dumps(chats))
    for folder in ("cluster", "experiment"):
        Path("mine", folder).mkdir(parents=True)
    shutil.copy(REPOSITORY / "conf/cluster/example_site.yaml", "mine/cluster/mysite.yaml")
    shutil.copytree(REPOSITORY / "examples", "examples")
    llamafactory_config = {
        "model_name_or_path": "lab/model",
        "stage": "sft",
        "finetuning_type": "lora",
        "dataset": "sums",
    }
    Path("their_sft.yaml").write_text(yaml.safe_dump(llamafactory_config | {"dataset_dir": "."}))
    listing = {"file_name": "sums.jsonl", "columns": {"prompt": "prompt", "response": "answer", "query": None}}
    Path("dataset_info.json").write_text(json.dumps({"sums": listing}))


class Reader:
    """Follows a page as its reader would, but with tiny models and short runs."""

    def __init__(self, models, monkeypatch):
        self.models = models
        self.monkeypatch = monkeypatch
        self.model = shutil.copytree(models(), Path("tiny/model").absolute())
        language_models.make_tokenizer(DEFAULT_SYSTEM_TURN + language_models.CHATML).save_pretrained(self.model)

    def follow(self, text):
        """Runs a page's fences in order. Returns a description of each that does not do what the page says."""
        fences = read_fences(text)
        # Shortening a run changes what it prints, and what later commands print about it.
        self.shortens = not any(fence.output for fence in fences)
        for fence in reversed(fences):
            if fence.file:
                fence.write_file()
        faults = []
        for fence in fences:
            printed = io.StringIO()
            with redirect_stdout(printed), redirect_stderr(printed):
                failed = self._run_fence(fence)
            if any(line.startswith("Error:") for line in fence.output):
                failed = []
            problems = [f"fails: {statement}" for statement in failed]
            problems += [f"does not print: {line}" for line in find_missing_lines(fence.output, printed.getvalue())]
            if problems:
                faults.append(
                    "\n".join([f"The fence at line {fence.line}", *problems, "It prints:", printed.getvalue()])
                )
        return faults

    def _run_fence(self, fence):
        """Returns the statements that failed."""
        if fence.file:
            fence.write_file()
        elif fence.language == "python" and fence.output:
            self._make_earlier_runs(fence.text)
            exec(fence.text, {"__name__": "__main__"})
        return [statement for statement in fence.statements if self._run_statement(statement) != 0]

    def _run_statement(self, statement):
        program, _, rest = statement.partition(" ")
        if command := match_command(statement):
            return self._run_command(command)
        if program in FILE_PROGRAMS:
            self._make_earlier_runs(statement.partition("\n")[0])
            return run_shell(statement)
        if program == "python" and rest.startswith("- <<"):
            exec("\n".join(statement.splitlines()[1:-1]), {"__name__": "__main__"})
        elif program == "python" and Path(script := rest.split()[0]).is_file():  # a script that the page has made
            self.monkeypatch.setattr("sys.argv", shlex.split(rest, comments=True))
            self.monkeypatch.syspath_prepend(Path(script).parent)
            exec(Path(script).read_text(encoding="utf-8"), {"__name__": "__main__"})
        return 0

    def _run_command(self, command):
        words = shlex.split(command["words"], comments=True)
        end = next((index for index, word in enumerate(words) if word in ("|", ">")), len(words))
        arguments = self._adapt(words[:end])
        typed = subprocess.check_output(command["input"] or "echo Where is the kettle?", shell=True, text=True)
        with self.monkeypatch.context() as patches:
            patches.setattr("sys.stdin", io.StringIO(typed))
            for assignment in command["variables"].split():
                patches.setenv(*assignment.split("=", 1))
            if end == len(words):
                return main(arguments)
            with redirect_stdout(io.StringIO()) as piped:
                status = main(arguments)
        pipeline = " ".join(word if word in ("|", ">") else shlex.quote(word) for word in words[end:])
        return status or run_shell(f"cat {pipeline}", piped.getvalue())

    def _make_earlier_runs(self, line):
        for folder, command in EARLIER_RUNS.items():
            is_read = re.search(rf"(?<!run\.dir=){folder}(?![\w-])", line)
            if is_read and not Path(folder).exists():
                with redirect_stdout(io.StringIO()):
                    assert main([*command, *tiny(self.model, *SHORT, f"run.dir={folder}")]) == 0

    def _adapt(self, arguments):
        """Returns the arguments without whatever would be downloaded, take long, or need a server."""
        command = arguments[0]
        line = " ".join(arguments)
        self._make_earlier_runs(line)
        if "eval.lm_eval=" in line:
            task = lm_eval_tasks.write_tasks(8)[0]
            arguments = [re.sub(r"(?<=eval.lm_eval=).*", task, argument) for argument in arguments]
        arguments = [argument for argument in arguments if not re.fullmatch(r"data=(?!automata)\w+", argument)]
        if command in COMPOSING_COMMANDS and not {"--cfg", "--help"} & set(arguments):
            arguments += [*self._choose_models(line), *tiny(None)[1:], *self._limit_length(line)]
        if command == "dashboard" or (self.shortens and re.search(r"^(train|sweep|compare) .*cluster=(?!local)", line)):
            arguments.append("--dry-run")  # each has tests against its server
        if command == "chat":
            arguments = [str(self.model) if word == DEFAULT_MODEL else word for word in arguments]
            arguments += ["--max-new-tokens", "2"]
        if command == "export":
            shutil.rmtree("out", ignore_errors=True)
        return arguments

    def _choose_models(self, line):
        if re.search(r"shakespeare|model=nanogpt|model\.name=(runs/|scratch:)", line):
            return []
        if re.search(r"stage=embed|embedding_losses", line):
            return [f"model.name={embedding.make_encoder(self.models)}"]
        if re.search(r"smolvlm|llava1_5", line):
            return [f"model.name={vision.make_vision_model(self.models, 'idefics3')}"]
        overrides = [f"model.name={self.model}"]
        if re.search(r"tinyllava|vision_tower|connectors", line):
            step = "align:" if line.startswith("sweep tinyllava") else ""
            overrides.append(f"{step}model.vision_tower={vision.make_vision_model(self.models, 'clip')}")
        return overrides

    def _limit_length(self, line):
        overrides = [f"{group}.max_new_tokens=2" for word, group in NEW_TOKENS.items() if word in line]
        if self.shortens:
            overrides += SHORT
        elif not line.startswith("verify"):
            overrides.append("train.max_steps=2")  # the second step is the first to show the time left
        if self.shortens and line.startswith("sweep"):
            overrides += ["seed=0", "optimizer.lr=0.001"]
        if self.shortens and line.startswith("compare"):
            overrides += ["seed=0", "--no-tune"]  # tests/sweeps/test_compare.py runs the waves
        return overrides


def match_command(statement):
    return COMMAND.fullmatch(statement.replace("python train.py", "harness train", 1))


def run_shell(script, typed=""):
    """Runs a shell script, prints its output, and returns its exit status."""
    result = subprocess.run(["bash", "-c", script], input=typed, capture_output=True, text=True)
    print(result.stdout + result.stderr, end="")
    return result.returncode


def list_cases():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if re.search(r'^(harness |python train|```text title="Output")', text, re.MULTILINE):
            marks = [] if page.name in DEFAULT_SUITE_PAGES else [pytest.mark.full]
            yield pytest.param(text, id=str(page.relative_to(REPOSITORY)).removeprefix("docs/"), marks=marks)


def run_array_at_once(script, requests, previous_array):
    """A mock of the submission of a job array. Its runs have finished, in one process each, when it returns."""
    for index, request in enumerate(requests):
        request.mark_launched(f"1_{index}")
        request.task.config["cluster"] = {"name": "local"}
        request.task.config["engine"] |= {"device": "cpu", "processes": None}
        with redirect_stdout(io.StringIO()):
            assert run_task(request.task) == 0
    return "1"


@pytest.fixture
def reader(models, started, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_files()
    mock_slurm_commands(Path("slurm").absolute(), monkeypatch)
    monkeypatch.setattr(slurm, "_submit_array", run_array_at_once)
    return Reader(models, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("text", list(list_cases()))
def test_a_pages_commands_run_and_print_what_it_shows(text, reader):
    if faults := reader.follow(text):
        pytest.fail("\n\n".join(faults), pytrace=False)


@pytest.mark.slow
def test_a_changed_message_and_a_failing_command_are_found(reader):
    page = '```sh\nharness train method.rnak=4\n```\n\n```text title="Output"\n{}\n```\n'
    assert reader.follow(page.format("Error: ... Did you mean ...")) == []
    (fault,) = reader.follow(page.format("Error: ... Do you mean ..."))
    assert "does not print: Error: ... Do you mean" in fault
    (fault,) = reader.follow(page.format("..."))
    assert "fails: harness train method.rnak=4" in fault


@pytest.mark.parametrize(
    ("shown", "printed", "matches"),
    [
        ("step 3/21  loss 1.2345  1,204 tokens/s", "step 2/2 loss 6.0100  98 tokens/s", True),
        ("step 3/21  loss 1.2345  1,204 tokens/s", "step 2/2 loss 6.0100  98 examples/s", False),
        ("step 3/21  loss 1.2345", "step 2/2  loss 6.0100  98 tokens/s", False),
        ("step 3/21  loss 1.2345 ...", "step 2/2  loss 6.0100  98 tokens/s", True),
        ("step 3/21  loss 1.2345", "step 2/2  loss nan", False),
        ("model   lab/Model-135M", "model   /tmp/tiny", True),
        ("The adapter is in runs/a/model, and", "The adapter is in /tmp/b, and", True),
        ("The adapter is in runs/a/model, and", "The model is in /tmp/b, and", False),
        ("selected by eval/loss", "selected by test/loss", False),
        ("Talk to it: harness chat runs/a", "Talk to it:  /env/bin/python -m harness chat runs/a", True),
        ("lora-seed_0-4ccb7af4  start", "lora-seed_1-cfb38630  start", True),
        ("python train.py seed=1", ".venv/bin/harness train seed=1", True),
    ],
)
def test_only_numbers_and_paths_are_wildcards(shown, printed, matches):
    assert (find_missing_lines([shown], printed) == []) == matches
