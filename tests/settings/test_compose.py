from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from harness.core.errors import UserError
from harness.core.settings import registry
from harness.core.settings.base import package_resource
from harness.core.settings.override_text import quote
from harness.engines.settings import EngineSettings
from harness.settings.validation import to_settings
from tests.support.runs import compose_settings

SHIPPED = sorted(f"{file.parent.name}={file.stem}" for file in package_resource("conf").glob("*/*.yaml"))
FOR_PRETRAINING = ("data=automata", "model=nanogpt")


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def config(harness, *arguments):
    result = harness.command("train", "--cfg", "job", "--resolve", *arguments)
    assert result.status == 0, result.err
    return yaml.safe_load(result.out)


@pytest.mark.parametrize("choice", SHIPPED)
def test_every_shipped_choice_composes_and_its_stored_form_reads_back(choice):
    needed = ["method.type=loha"] if choice == "method=peft" else []
    settings = compose_settings(choice, *needed, *(("stage=pt", "method=full") if choice in FOR_PRETRAINING else ()))
    assert to_settings(yaml.safe_load(yaml.safe_dump(settings.to_dict()))).to_dict() == settings.to_dict()


@pytest.mark.parametrize(
    ("stage", "method", "rate", "demo"),
    [
        ("sft", "lora", 2e-4, "chat"),
        ("sft", "full", 2e-5, "chat"),
        ("dpo", "lora", 5e-5, "pairs"),
        ("dpo", "full", 5e-6, "pairs"),
    ],
)
def test_defaults_that_depend_on_two_groups(stage, method, rate, demo):
    settings = compose_settings(f"stage={stage}", f"method={method}")
    assert (settings.optimizer.lr, settings.data.path) == (rate, f"demo:{demo}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=lroa", "Did you mean lora?"),
        ("method=LoRA", "Did you mean lora?"),
        ("metod=lora", "Did you mean method?"),
        ("method.rnak=4", "Did you mean method.rank?"),
        ("+method.rnak=4", "Did you mean method.rank?"),
        ("lr=1e-4", "Did you mean optimizer.lr?"),
        ("train.lr=1e-4", "Did you mean optimizer.lr?"),
        ("model=Qwen/Qwen3-8B", "set model.name"),
        ("train=fast", "a group of keys"),
        (
            "method=full method.rank=8",
            "method.rank does not apply to method=full. Remove it, or use method=galore or method=lora",
        ),
        ("stage.beta=0.2", "does not apply to stage=sft"),
        ("stage=dpo stage.loss=sigmod", "Did you mean sigmoid?"),
        ("stage=dpo stage.loss=ipo stage.label_smoothing=0.1", "only with stage.loss=sigmoid"),
        ("stage=dpo stage.label_smoothing=0.6", "stage.label_smoothing=0.6: should be less than or equal to 0.5"),
        ("stage=dpo stage.gamma=1", "only with stage.loss=simpo"),
        ("stage=dpo stage.ref_bits=4", "stage.ref_model, which is not set"),
        ("stage=dpo stage.ref_adapters=a", "stage.ref_model, which is not set"),
        ("stage=dpo stage.ref_model=a stage.ref_bits=3", "stage.ref_bits=3: should be 4 or 8"),
        ("stage=dpo stage.ref_model=a stage.loss=orpo", "uses no reference"),
        ("method.rank=0", "method.rank=0: should be greater than 0"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("schedule.warmup=2.5", "whole number of steps"),
        ("schedule.min_lr=1", "above optimizer.lr"),
        ("seed=-1", "seed=-1"),
        ("logger.project=lab/tuning", "A team goes in logger.entity"),
        (f"logger.tags={'a' * 65}", "1 to 64 characters"),
        ("seed=0,1", "Add -m"),
        ("method.target=q_proj,v_proj", "method.target=[q_proj,v_proj]"),
        ("seed=range(1000000000)", "50,000"),
        ("data.columns.promt=q", "Did you mean prompt?"),
        ("data.sources=[{path:a,wieght:2}]", "Did you mean data.sources.a.weight?"),
        ("data.sources=[a] data.path=b", "both set"),
        ("data.eval_path=a data.eval_fraction=0.1", "both set"),
        ("data.encoding=klingon", "no text encoding"),
        ("optimizer.lr=${nothing}", "optimizer.lr: Interpolation key 'nothing' not found"),
        ("hydra.job.chdir=true", "The working directory never changes"),
        ("train.jsonl", "KEY=VALUE"),
        ("seed.x=1", "seed"),
        ("--confg-dir=x", "Did you mean --config-dir?"),
        ("--config-name=missing", "Cannot compose 'missing'"),
    ],
)
def test_a_mistake_names_the_key_and_the_remedy(harness, overrides, message):
    result = harness.command("train", *overrides.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err and len(result.err.splitlines()) <= 3


def test_hydras_habits(harness, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    values = config(
        harness, "+experiment=smoke", "~train.batch_size", "++method.rank=4", "method.alpha=${method.rank}",
        "+rate=3e-4", "optimizer.lr=${rate}",
        "run.dir=${oc.env:SCRATCH}/${hydra:runtime.choices.method}-${seed}", "+data.columns.prompt=q",
    )  # fmt: skip
    assert (values["train"]["max_steps"], values["train"]["batch_size"], values["logger"]) == (4, 8, {"name": "none"})
    assert (values["method"]["alpha"], values["optimizer"]["lr"]) == (4, 3e-4)
    assert (values["run"]["dir"], values["data"]["columns"]) == ("/scratch/lora-0", {"prompt": "q"})
    assert "lr: null" in harness.command("train", "--cfg", "job", "-p", "optimizer").out
    assert harness.command("train", "--cfg", "job", "-p", "data").out.count("- 0.0\n") == 4  # two ranges, no alias
    assert "method:     adalora, badam, connector" in harness.command("train", "--help").out


def test_an_interpolation_sees_resolved_defaults_and_text_stays_text():
    settings = compose_settings(
        "logger.project=lr${optimizer.lr}-a${method.alpha}", "model.revision=1234e56", "run.dir=0.10"
    )
    assert (settings.logger.project, settings.model.revision) == ("lr0.0002-a16.0", "1234e56")
    assert settings.run.dir.endswith("/0.10")
    assert compose_settings("train.max_grad_norm=null", "seed=${method.rank}").train.max_grad_norm is None


def test_a_users_own_files(harness):
    write("mine/method/wide.yaml", "defaults: [lora]\nrank: 64\n")
    write("mine/study.yaml", "defaults:\n  - config\n  - override stage: dpo\n  - _self_\nseed: 5\n")
    values = config(harness, "--config-dir", "mine", "--config-name", "study", "method=wide")
    assert (values["method"]["alpha"], values["stage"]["name"], values["seed"]) == (128, "dpo", 5)
    write("mine/method/typo.yaml", "name: lora\nrnak: 1\n")
    write("mine/method/broken.yaml", "name: [\n")
    for choice, message in (("typo", "Did you mean method.rank?"), ("broken", "broken.yaml")):
        assert message in harness.command("train", "--config-dir", "mine", f"method={choice}").err
    write("mine/method/lora.yaml", "name: lora\n")
    assert "name of a built-in file" in harness.command("train", "--config-dir", "mine").err


@pytest.mark.slow
def test_a_preset_does_not_leak_onto_another_model_or_file(harness):
    write("mine/model/pinned.yaml", "name: lab/a\nrevision: v1\nchat_template: plain\n")
    common = ("--config-dir", "mine", "model=pinned")
    assert config(harness, *common)["model"]["revision"] == "v1"
    other = config(harness, *common, "model.name=lab/b")["model"]
    assert (other["name"], other["revision"], other["chat_template"]) == ("lab/b", None, None)
    assert config(harness, *common, "model.name=lab/b", "model.revision=v1")["model"]["revision"] == "v1"
    assert (
        compose_settings("data=ultrafeedback", "data.path=a.jsonl").data == compose_settings("data.path=a.jsonl").data
    )


def test_a_part_whose_need_is_not_offered_is_refused_with_one_that_works(monkeypatch):
    class Flat(EngineSettings):
        pass

    monkeypatch.setitem(registry.get_choices("engine"), "flat", Flat)
    assert compose_settings("engine.name=flat").engine.name == "flat"
    with pytest.raises(
        UserError, match=r"optimizer=adafactor does not work with engine=flat: .*Use engine=ddp or engine=fsdp"
    ):
        compose_settings("engine.name=flat", "optimizer=adafactor")


@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1).filter(lambda text: "${" not in text))
def test_quoted_text_arrives_as_it_is(text):
    assert compose_settings(f"logger.entity={quote(text)}").logger.entity == text


KEYS = st.sampled_from(
    ["seed", "method", "method.name", "data", "data.sources", "data.columns", "run.dir", "model.name", "~stage"]
)


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(
            KEYS, st.lists(st.sampled_from([*"[]{}(),:'\\=$. é", "${", "null", "1", "path", "range"]), max_size=6)
        )
    )
)
def test_any_override_gives_settings_or_a_message(overrides):
    for key, pieces in overrides:
        try:
            assert compose_settings(f"{key}={''.join(pieces)}").to_dict()
        except UserError as error:
            assert str(error)
