"""Each leaner form against the library's own, and what it is meant to save."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from harness.core.types import Example, Tokens, Wants
from harness.execution.micro_batches import DUMMY_BATCH
from harness.models.families import MODEL_FAMILIES, LayerNorms
from harness.models.fused.layers import fuse_layers, get_fused_kinds
from harness.models.fused.mlp import is_fusable_mlp
from harness.models.fused.norms import is_fusable_norm
from harness.models.heads import lm_head
from harness.models.packing.collate import PackedCollator, PaddedCollator
from harness.models.packing.flash_attention import attend_in_one_call
from harness.models.packing.segment_attention import AttentionOptions, attend_by_segment
from harness.models.packing.segments import MaskSpec
from tests.support.mocks.flash_attention import mock_flash_kernels
from tests.support.reference import assert_equal, compute_gradients, sft_loss
from tests.support.runs import assert_same_run, compute_loss_and_gradients
from tests.support.tiny.language_models import DECODER, ROUTED, SHARED_EXPERTS, WINDOWED, load_plain, save_model
from tests.support.tiny.rows import stage_rows


def started(harness, *overrides):
    """With adapters that are no longer zero."""
    loop = harness.loop(f"data.path={stage_rows('sft', 32)}", *overrides)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in loop.executor.engine.policy.trainable_parameters():
        if "lora_B" in name:
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    return loop


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", "method=lora"),
        ("llama", "method=rslora train.gradient_checkpointing=true"),
        ("llama_tied", "method=lora method.bias=all"),
        ("llama_tied", "method=lora method.peft.lora_bias=true method.target=[q_proj]"),
        ("llama", "method=lora method.target=[all,lm_head]"),
        ("llama", "method=dora"),
        ("llama", "method=pissa method.rank=2"),
        ("llama", "method=lora method.rank=48 method.freeze_a=true"),
        ("llama", "method=lora method.target=[q_proj,v_proj,up_proj]"),
        ("llama", "method=qlora"),
        ("llama_deep", "method=freeze"),
        ("qwen3", "method=lora"),
        ("gemma2", "method=lora"),
        ("gpt2", "method=lora"),
    ],
)
def test_the_fused_layers_give_the_plain_ones_loss_and_gradient(harness, models, family, method):
    job = (f"model.name={models(family)}", *method.split())
    fused, plain = (started(harness, *job, f"model.fast_path={choice}") for choice in ("true", "false"))
    policies = (loop.executor.engine.policy for loop in (fused, plain))
    assert [bool(get_fused_kinds(policy)) for policy in policies] == [True, False]
    assert_equal(compute_loss_and_gradients(fused), compute_loss_and_gradients(plain))


LAYER_OPTIONS = {
    "gemma3_text": WINDOWED | {"attn_logit_softcapping": 0.5},
    "glm4_moe": SHARED_EXPERTS | {"use_qk_norm": True, "first_k_dense_replace": 1},
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.2},
    "mixtral": {"num_local_experts": 4},
    "olmo3": WINDOWED,
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 16, "mlp_only_layers": [1]},
    "qwen3_moe": ROUTED,
    "smollm3": {"no_rope_layers": [0, 1]},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind, family in MODEL_FAMILIES.items() if family.layer_norms])
def test_every_fused_decoder_layer_gives_the_gradient_of_transformers(harness, tmp_path, kind):
    folder = save_model(tmp_path / kind, kind, DECODER | LAYER_OPTIONS.get(kind, {}))
    loop = started(harness, f"model.name={folder}", "method=full", "train.batch_size=3")
    assert "decoder_layer" in loop.forward_path.fused_layers
    plain = load_plain(folder)
    expected = compute_gradients(plain, sft_loss(plain, loop.batches.at(1)))
    assert_equal(compute_loss_and_gradients(loop)[1], expected)


@pytest.mark.slow
def test_a_method_whose_layers_take_turns_resumes_exactly_in_bf16(harness, models):
    job = (f"model.name={models('llama_deep')}", "method=badam", "method.switch_interval=1", "train.precision=bf16")
    job += ("train.max_steps=5", "train.batch_size=2", "train.save_every=3", "train.keep_checkpoints=null")
    run = harness.train(*job)
    assert_same_run(harness.train(*job, f"run.resume={run.checkpoint(3)}"), run)


def test_a_decoder_layer_that_differs_when_it_is_fused_runs_its_own_pass(harness, monkeypatch, capsys):
    swapped = LayerNorms(None, "input_layernorm", "post_attention_layernorm", None)
    monkeypatch.setitem(MODEL_FAMILIES, "llama", replace(MODEL_FAMILIES["llama"], layer_norms=swapped))
    loop = started(harness)
    assert "decoder layers run their own forward pass" in "".join(capsys.readouterr())
    assert (loop.forward_path.fused_layers, loop.executor.collator) == (["lora", "mlp", "norm"], PackedCollator())
    assert_equal(
        compute_loss_and_gradients(loop), compute_loss_and_gradients(started(harness, "model.fast_path=false"))
    )


@pytest.mark.parametrize("name", ["self_attn", "self_attn.k_proj", "mlp.act_fn", "mlp.up_proj.lora_A.default"])
def test_a_hook_inside_a_layer_is_still_called(harness, name):
    loop = started(harness, "train.micro_batch_tokens=4000")
    expected = compute_loss_and_gradients(loop)
    calls = []
    loop.executor.engine.policy.decoder_blocks()[0].get_submodule(name).register_forward_hook(
        lambda *_: calls.append(1)
    )
    assert_equal(compute_loss_and_gradients(loop), expected)
    assert calls


def list_matmuls(loop, example):
    """Returns the shapes of the matmuls with base weights that a forward and a backward pass take."""
    shapes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.addmm_.default and min(args[2].shape) >= 32:
                shapes.append((len(args[1]), *args[2].shape))
            return operator(*args, **kwargs or {})

    engine = loop.executor.engine
    engine.policy.train()
    with Watch():
        engine.backward(
            engine.forward(loop.executor.collator.collate([example], engine.ranks.device))["log_probs"].sum()
        )
    return shapes


def test_a_layer_takes_four_matmuls_and_the_last_skips_the_tokens_that_nothing_reads(harness):
    ids = np.arange(41)
    example = Example((Tokens(ids, np.isin(ids, [31, 32, 40])),))
    first = [(40, 32, 64), (40, 32, 32), (40, 32, 96), (40, 48, 32)]
    last = [(10, 32, 32), (40, 32, 32), (3, 32, 32), (3, 32, 96), (3, 48, 32)]
    plain = list_matmuls(started(harness), example)
    assert plain[:9] == first + last
    recomputing = list_matmuls(started(harness, "train.gradient_checkpointing=true"), example)
    assert Counter(recomputing) - Counter(plain) == Counter(first[:-1] + last)  # nothing needs a layer's own result


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_gradients_arrive_in_one_order_whatever_the_micro_batch_as_zero2_needs(harness, models, family, method):
    loop = started(harness, f"model.name={models(family)}", f"method={method}")
    engine = loop.executor.engine
    orders = []
    for name, parameter in engine.policy.trainable_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: orders[-1].append(name))
    for examples in (loop.batches.at(1), loop.batches.at(1)[:1], DUMMY_BATCH):
        orders.append([])
        engine.backward(
            engine.forward(loop.executor.collator.collate(examples, engine.ranks.device))["log_probs"].sum()
        )
    assert orders[0] == orders[1] == orders[2]


@given(st.lists(st.lists(st.booleans(), min_size=2, max_size=30), min_size=1, max_size=4), st.booleans())
def test_the_last_layer_has_queries_for_exactly_the_tokens_from_each_segments_first_output(masks, share):
    sequences = [
        Tokens(np.arange(len(mask) + 1) * (1 if share else row + 1), np.array([False, *mask[:-1], True]))
        for row, mask in enumerate(masks)
    ]
    batch = PackedCollator().collate([Example(tuple(sequences))], torch.device("cpu"))
    outputs = sorted(set(batch.targets.host_positions))
    rows = batch.segments.get_output_rows(torch.device("cpu"))
    assert (rows is None) == (len(outputs) > 0.9 * batch.input_ids.numel())
    if rows:
        query, key, value = torch.randn(3, 1, 2, batch.input_ids.numel(), 4)
        options = AttentionOptions(MaskSpec(5), 0.5)
        expected = attend_by_segment(query, key, value, batch.segments, options)[:, outputs]
        with mock_flash_kernels():
            for attend in (attend_by_segment, attend_in_one_call):
                actual = attend(query[:, :, rows.queries], key, value, rows.segments, options)
                assert_equal(actual[:, rows.outputs_among_queries], expected)


@pytest.mark.parametrize(("family", "norms", "layers"), [("qwen3", 9, 2), ("gemma2", 9, 2), ("gpt2", 0, 0)])
def test_only_layers_that_compute_what_llamas_do_are_fusable(models, family, norms, layers):
    modules = list(load_plain(models(family)).modules())
    assert (sum(map(is_fusable_norm, modules)), sum(map(is_fusable_mlp, modules))) == (norms, layers)


@pytest.mark.parametrize(
    ("base", "forward"),
    [
        (LlamaMLP, lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))),
        (LlamaMLP, lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=30)) * self.up_proj(x))),
        (LlamaMLP, lambda self, x: nn.functional.dropout(LlamaMLP.forward(self, x), 0.1, self.training)),
        (LlamaRMSNorm, lambda self, x: LlamaRMSNorm.forward(self, x - x.mean(-1, keepdim=True))),
        (LlamaRMSNorm, lambda self, x, gate=None: LlamaRMSNorm.forward(self, x if gate is None else x * gate)),
    ],
    ids=["swapped", "clamped", "dropout", "centred", "gated"],
)
def test_a_layer_that_differs_from_llamas_in_one_detail_is_not_fusable(base, forward):
    argument = LlamaConfig(hidden_size=8, intermediate_size=8, num_attention_heads=2) if base is LlamaMLP else 8
    is_fusable = is_fusable_mlp if base is LlamaMLP else is_fusable_norm
    with torch.device("meta"):
        same = base(argument)
        changed = type("Changed", (base,), {"forward": forward})(argument).eval()
    state = torch.get_rng_state()
    assert is_fusable(same) and not is_fusable(changed)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_norm_with_a_weight_for_each_head_is_not_fusable():
    assert not is_fusable_norm(LlamaRMSNorm((2, 8)))


@given(st.integers(1, 9), st.integers(1, 4), st.floats(0.3, 2), st.booleans(), st.booleans())
def test_a_frozen_heads_slopes_are_its_gradient_for_any_loss(count, rows, temperature, bias, extras):
    torch.manual_seed(count)
    layer = nn.Linear(5, 11, bias).requires_grad_(False)
    wants = Wants(temperature=temperature, entropy=extras)
    hidden = torch.randn(count, 5, requires_grad=True)
    targets = torch.randint(11, (count,))
    weights = torch.randn(count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lm_head, "get_chunk_logit_count", lambda **_: rows * 11)
        patch.setattr(lm_head, "CPU_BLOCK_LOGITS", 2 * 11)
        both = [
            lm_head.run_frozen_head(layer, hidden, targets, {}, wants),
            lm_head.compute_token_outputs(layer(hidden), targets, {}, wants),
        ]
    gradients = [torch.autograd.grad(each["token_log_probs"].exp() @ weights, hidden) for each in both]
    assert_equal(*zip(both, gradients, strict=True))


def test_in_bf16_a_small_adapter_is_not_rounded_away():
    torch.manual_seed(0)
    model = inject_adapter_in_model(LoraConfig(target_modules=["0"]), nn.Sequential(nn.Linear(64, 64, bias=False)))
    layer = model[0]
    x = torch.randn(4096, 64).bfloat16()
    layer.base_layer.bfloat16()
    nn.init.normal_(layer.lora_B["default"].weight, std=1e-4)
    update = (x.float() @ layer.get_delta_weight("default").T).detach()
    exact = x.float() @ layer.base_layer.weight.float().T

    def share_that_arrives():
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return float(((layer(x) - exact) * update).sum() / update.square().sum())

    assert share_that_arrives() < 0.7
    fuse_layers(model, has_unsharded_layers=True)
    assert share_that_arrives() == pytest.approx(1, abs=0.05)


def test_a_fused_pass_keeps_far_less_and_twice_the_length_keeps_twice_as_much(harness):
    def kept_bytes(loop, length):
        sizes = {}
        engine = loop.executor.engine

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        row = Example((Tokens(torch.arange(length).numpy() % 300, torch.arange(length).numpy() > 0),))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = engine.forward(loop.executor.collator.collate([row], engine.ranks.device))
        assert outputs["log_probs"].requires_grad
        return sum(sizes.values())

    fused, plain = (started(harness, f"model.fast_path={choice}") for choice in ("true", "false"))
    plain.executor.collator = PaddedCollator(uses_own_logits=True)  # as transformers runs it
    assert kept_bytes(fused, 1000) < 2 / 3 * kept_bytes(plain, 1000)
    assert kept_bytes(fused, 2000) / kept_bytes(fused, 1000) == pytest.approx(2, rel=0.05)


@pytest.mark.slow
@pytest.mark.full
def test_compiled_layers_give_the_same_gradient_and_compile_nothing_after_the_first_step(harness, models):
    job = (f"model.name={models('llama_deep')}", "train.micro_batch_tokens=200")
    plain, compiled = (started(harness, *job, f"train.compile={choice}") for choice in ("false", "true"))
    counter = CompileCounterWithBackend("aot_eager")
    counts = []
    with torch.compiler.set_stance(force_backend=counter):
        for step in range(1, 5):
            assert_equal(compute_loss_and_gradients(compiled, step), compute_loss_and_gradients(plain, step))
            counts.append(counter.frame_count)
        # Layers share their code, so another model's, however many, need none.
        compute_loss_and_gradients(
            started(harness, *job, f"model.name={models('llama_deep', seed=1)}", "train.compile=true")
        )
    assert 0 < counts[0] == counter.frame_count


def test_compiling_is_refused_or_announced_where_it_cannot_work(harness):
    assert "train.compile runs a layer as one piece" in harness.refusal("train.compile=true", "engine=zero3")
    harness.train("train.compile=true", "model.fast_path=false", "train.max_steps=1")
    assert "train.compile has no effect" in harness.last.err
