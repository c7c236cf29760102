"""Against PEFT in a plain loop."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.reference import assert_equal
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import write_jsonl

STEPS = 10
LR = 0.002
JOB = (
    f"train.max_steps={STEPS}", "train.batch_size=2", "schedule=constant", f"optimizer.lr={LR}", "optimizer.eps=1e-3",
    "train.max_grad_norm=null", "data.eval_fraction=0", "method.rank=4",
)  # fmt: skip
PATTERN = r".*layers.[0-9]+.mlp.(up|down)_proj|.*1.self_attn.q_proj"
TOKENS = torch.arange(5, 30)[None]


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LR, eps=1e-3, weight_decay=0)


def loraplus(model):
    return create_loraplus_optimizer(model, torch.optim.AdamW, lr=LR, loraplus_lr_ratio=16, eps=1e-3, weight_decay=0)


def peft_from_our_start(loop, folder, **options):
    model = get_peft_model(
        load_plain(folder), LoraConfig(r=4, lora_alpha=8, **{"target_modules": "all-linear"} | options)
    )
    for name, ours in loop.executor.engine.policy.lm.named_parameters():
        if name.endswith("lora_A.default.weight"):
            model.base_model.model.get_parameter(name).data.copy_(ours)
    return model


def train(model, optimizer, loop):
    for step in range(1, STEPS + 1):
        reference.sft_loss(model, loop.batches.at(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow
@pytest.mark.default_cases(5)
@pytest.mark.parametrize(
    ("family", "overrides", "options", "optimizer"),
    [
        ("llama", "method=rslora", {"use_rslora": True}, adamw),
        ("llama_tied", "method=dora", {"use_dora": True}, adamw),
        ("gpt2", "method=dora", {"use_dora": True}, adamw),
        ("llama", "method=loraplus method.dora=true", {"use_dora": True}, loraplus),
        ("llama", f"method.target='{PATTERN}'", {"target_modules": PATTERN}, adamw),
        ("llama", "method.extra_modules=[norm,lm_head]", {"modules_to_save": ["model.norm", "lm_head"]}, adamw),
        (
            "llama",
            "method.peft={rank_pattern:{q_proj:2},alpha_pattern:{v_proj:3},exclude_modules:up_proj}",
            {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}, "exclude_modules": ["up_proj"]},
            adamw,
        ),
        (
            "llama_tied",
            "method.peft.lora_bias=true method.target=q_proj",
            {"lora_bias": True, "target_modules": ["q_proj"]},
            adamw,
        ),
        (
            "mixtral",
            "method.peft.target_parameters=experts.down_proj method.target=q_proj",
            {"target_parameters": ["experts.down_proj"], "target_modules": ["q_proj"]},
            adamw,
        ),
    ],
)
def test_ten_steps_equal_pefts(harness, models, tmp_path, family, overrides, options, optimizer):
    job = (*JOB, f"model.name={models(family)}", *overrides.split())
    loop = harness.loop(*job)
    model = peft_from_our_start(loop, models(family), **options)
    for name, ours in loop.executor.engine.policy.lm.named_parameters():
        if name.endswith("lora_B.default.bias"):
            assert not ours.any()
    train(model, optimizer(model), loop)
    model.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    run = harness.train(*job)
    assert_equal(run.weights(), load_file(tmp_path / "theirs" / "adapter_model.safetensors"))
    set_peft_model_state_dict(model, run.weights())  # so that only the saved config is compared
    assert_equal(load_plain(run.model)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.slow
@pytest.mark.default_cases(2)
@pytest.mark.parametrize(("family", "rslora"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_pissa_equals_pefts_and_is_saved_as_its_conversion(harness, models, tmp_path, family, rslora):
    job = (
        *JOB,
        f"model.name={models(family)}",
        "method=pissa",
        "method.pissa_iterations=-1",
        f"method.rslora={rslora}",
    )
    loop = harness.loop(*job)
    model = peft_from_our_start(loop, models(family), init_lora_weights="pissa", use_rslora=rslora)
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    model.peft_config["default"].init_lora_weights = "pissa"
    train(model, adamw(model), loop)
    model.save_pretrained(tmp_path / "theirs", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    run = harness.train(*job)
    assert_equal(run.weights(), load_file(tmp_path / "theirs" / "adapter_model.safetensors"))
    config = json.loads((run.model / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (8, pytest.approx(8 * (2**0.5 if rslora else 2)))
    from_checkpoint = harness.loop(f"model.name={run.checkpoint(STEPS)}").executor.engine.policy.unpacked_lm()
    assert_equal(from_checkpoint(TOKENS).logits, load_plain(run.model)(TOKENS).logits)


@pytest.mark.parametrize("options", ["method=pissa", "method=dora", "method=pissa method.dora=true"])
def test_the_start_is_the_base_also_from_half_precision_files(harness, models, options):
    folder = models(dtype=torch.bfloat16)
    lm = harness.loop(f"model.name={folder}", *options.split()).executor.engine.policy.unpacked_lm()
    assert_equal(lm(TOKENS).logits, load_plain(folder)(TOKENS).logits)


def test_a_randomised_svd_comes_near_the_exact_one(harness):
    def product(iterations):
        lm = harness.loop("method=pissa", f"method.pissa_iterations={iterations}").executor.engine.policy.unpacked_lm()
        layer = lm.model.layers[0].mlp.up_proj
        return layer.lora_B["default"].trained_half @ layer.lora_A["default"].trained_half

    exact, rough, fine = map(product, (-1, 0, 60))
    assert (fine - exact).norm() < 0.1 * (rough - exact).norm()


@pytest.mark.slow
def test_pissa_resumes_from_its_stored_start_whatever_the_svd_gives_now(harness, monkeypatch):
    job = ("method=pissa", "schedule=constant", "optimizer.lr=0.01")
    unbroken = harness.train(*job, "train.max_steps=4")
    broken = harness.train(*job, "train.max_steps=2")
    monkeypatch.setattr(torch, "svd_lowrank", lambda weight, rank, _, svd=torch.svd_lowrank: svd(weight, rank, 0))
    harness.train(*job, "train.max_steps=4", into=broken)
    torch.testing.assert_close(broken.weights(), unbroken.weights(), rtol=0, atol=0)


@pytest.mark.slow
def test_loraplus_at_ratio_1_is_lora_and_its_rates_hold_at_every_step(harness):
    plain, one = (harness.train("train.max_steps=3", *options) for options in ((), ("method.lr_ratio=1",)))
    torch.testing.assert_close(one.weights(), plain.weights(), rtol=0, atol=0)
    loop = harness.loop("method=loraplus", "method.target=[q_proj,embed_tokens]", "method.extra_modules=norm")
    engine = loop.executor.engine
    names = {parameter: name for name, parameter in engine.policy.named_parameters()}
    for step in (1, 7, 20):
        loop.rates.apply(engine.optimizer, step)
        rates = {
            names[p].split(".")[-3:][0]: group["lr"]
            for group in engine.optimizer.param_groups
            for p in group["params"]
            if "embedding" not in names[p]
        }
        embedding = {
            names[p].split(".")[-2]: group["lr"]
            for group in engine.optimizer.param_groups
            for p in group["params"]
            if "embedding" in names[p]
        }
        rate = loop.rates.scheduled(step)
        assert rates == pytest.approx({"lora_A": rate, "lora_B": 16 * rate, "modules_to_save": 16 * rate})
        assert embedding == pytest.approx({"lora_embedding_A": rate, "lora_embedding_B": 1e-6 * rate / 2e-4})


@pytest.mark.slow
@pytest.mark.default_cases(5)
@pytest.mark.parametrize("method", ["lora", "qlora", "freeze", "badam", "galore"])
@pytest.mark.parametrize(("family", "count"), [("llama_tied", 12), ("llama", 3)])  # the second fit in the padding rows
def test_new_tokens_are_single_ids_whose_rows_train(harness, models, method, family, count):
    tokens = [f"<t{index}>" for index in range(count)]
    data = write_jsonl("rows.jsonl", [{"prompt": tokens[0], "completion": tokens[-1]}])
    job = (
        f"method={method}",
        f"model.name={models(family)}",
        f"model.new_tokens={json.dumps(tokens)}",
        f"data.path={data}",
    )
    start = harness.loop(*job).executor.engine.policy.unpacked_lm()
    run = harness.train(*job, "train.max_steps=2", "optimizer.lr=0.01")
    assert AutoTokenizer.from_pretrained(run.model).encode("".join(tokens)) == list(range(400, 400 + count))
    model = load_plain(run.model)
    original = load_plain(models(family))
    for ends in ("get_input_embeddings", "get_output_embeddings"):
        before, after, old = (getattr(each, ends)().weight for each in (start, model, original))
        assert len(after) == max(408, 400 + count) and torch.equal(before[:400], old[:400])
        assert (before[400] - old[:400].mean(0)).abs().max() < 0.01 and not torch.equal(before[400], before[401])
        assert not torch.equal(before[400], after[400])
    assert torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight) == ("tied" in family)
    ids = torch.tensor([[5, 400, 399 + count]])
    for name in (run.path, run.checkpoint(2)):
        further = harness.loop(f"model.name={name}", f"data.path={data}", "method=full").executor.engine.policy
        assert_equal(further.unpacked_lm()(ids).logits, model(ids).logits)
        assert len(further.tokenizer) == 400 + count


@pytest.mark.slow
def test_a_continued_adapter_keeps_its_kind(harness):
    first = harness.train("method=dora", "method.rslora=true", "model.new_tokens=<a>", "train.max_steps=1")
    further = harness.train(f"model.name={first.path}", "model.new_tokens=<a>", "optimizer.lr=0", "train.max_steps=1")
    assert_equal(further.weights(), first.weights())
    for key in (
        "method.dora=false",
        "method.pissa=true",
        "method.layers=1",
        "model.new_tokens=<b>",
        "model.expand_layers=1",
    ):
        message = harness.refusal(f"model.name={first.path}", key)
        assert key.partition("=")[0] in message and "method.new_adapter=true" in message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method.peft.use_dora=true", "Use method.dora"),
        ("method.peft.rank_patern={q_proj:2}", "Did you mean method.peft.rank_pattern?"),
        ("method.peft.init_lora_weights=unknown", "method.peft.init_lora_weights"),
        ("method.peft.rank_pattern={q_prj:2}", "'q_prj' matches no adapted layer"),
        ("method.peft.exclude_modules=q_prj", "Did you mean q_proj?"),
        ("method.peft.lora_bias=true", "has no bias"),
        ("method.peft.init_lora_weights=orthogonal method.rank=3", "PEFT rejects"),
        ("method.pissa_iterations=2", "applies with method.pissa"),
        ("method.embedding_lr=1e-5", "applies with method.lr_ratio"),
        ("method=pissa method.rank=17", "only 16 singular vectors"),
        ("method=pissa method.target=embed_tokens", "works on linear layers"),
    ],
)
def test_mistakes(harness, overrides, message):
    assert message in harness.refusal(*overrides.split())


@pytest.mark.slow
@pytest.mark.parametrize("option", ["model.new_tokens=ZZTOOL", "method.extra_modules=wte"])
def test_tying_and_new_tokens_last_through_continued_runs_and_their_checkpoints(harness, models, option):
    job = ("train.max_steps=2", "optimizer.lr=0.01")
    run = harness.train(*job, f"model.name={models('gpt2')}", option, "method.dropout=0.1")
    for start in (lambda run: run.path, lambda run: run.checkpoint(2), lambda run: run.checkpoint(2)):
        earlier = run
        run = harness.train(*job, f"model.name={start(run)}")
        assert_equal(run.column("eval/loss")[0], earlier.column("eval/loss")[-1])
    model = load_plain(run.model)
    assert torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    assert (AutoTokenizer.from_pretrained(run.model).encode("ZZTOOL") == [400]) == ("ZZTOOL" in option)
    assert model.peft_config["default"].lora_dropout == 0.1


@pytest.mark.slow
def test_no_adapter_is_left_idle_or_dropped_in_silence(harness, models):
    def adapted(*overrides):
        run = harness.train("train.max_steps=2", *overrides)
        assert all(weight.any() for weight in run.weights().values())
        return {name.partition(".lora_")[0].rpartition(".")[2] for name in run.weights()}

    assert adapted("method.layers=1", "method.target=[lm_head,q_proj]") == {"lm_head", "q_proj"}
    assert adapted(f"model.name={models('mamba')}") == {"in_proj"}
    assert adapted(
        f"model.name={models('mixtral')}", "method.target=[]", "method.peft.target_parameters=down_proj"
    ) == {"experts"}
    assert "directly" in harness.refusal(f"model.name={models('mamba')}", "method.target=dt_proj")
    for overrides, message in (
        ("method.target=q_proj", "leaves them so"),
        ("method=dora", "is zero"),
        ("method=pissa", "is zero"),
    ):
        assert message in harness.refusal("method.llama_pro=true", "model.expand_layers=1", overrides)


def test_an_adapter_that_needs_a_changed_base_is_refused(harness, models):
    get_peft_model(load_plain(models()), LoraConfig(init_lora_weights="pissa_niter_4")).save_pretrained("unconverted")
    assert "Convert it to a plain adapter first" in harness.refusal("model.name=unconverted")
