import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from harness.core.types import Example, Tokens
from harness.models.heads import lm_head
from harness.models.packing.collate import PackedCollator, PaddedCollator
from tests.support import reference
from tests.support.reference import assert_equal
from tests.support.runs import compute_loss_and_gradients
from tests.support.tiny.language_models import DECODER, VOCABULARY, load_plain, save_model
from tests.support.tiny.rows import stage_rows

PACKED = ["llama", "llama_tied", "qwen", "qwen3", "mistral", "gemma2", "gpt2", "mixtral", "granite", "gemma4"]
PACKED += ["gpt_oss", "llama4", "deepseek", "qwen3_5", "qwen3_next", "nemotron_h", "granite_hybrid", "lfm2"]
PLAIN = ["bloom", "mamba"]


def load_in_fp64(folder):
    """In fp32, the reference's own rounding of Gemma 4's DPO gradient exceeds the tolerance on some CPUs."""
    model = load_plain(folder).double()
    model.set_experts_implementation("eager")  # the grouped kernel has no fp64
    return model


@pytest.mark.parametrize("family", PACKED + PLAIN)
def test_sft_equals_transformers_run_a_row_at_a_time(harness, models, family):
    loop = harness.loop(f"model.name={models(family)}", "method=full", f"data.path={stage_rows('sft', 8)}")
    assert isinstance(loop.executor.collator, PackedCollator if family in PACKED else PaddedCollator)
    means, gradients = compute_loss_and_gradients(loop)
    plain = load_plain(models(family))
    loss = reference.sft_loss(plain, loop.batches.at(1))
    assert_equal(means["loss"], loss.item())
    assert_equal(gradients, reference.compute_gradients(plain, loss))


@pytest.mark.slow
@pytest.mark.default_cases(9)
@pytest.mark.parametrize("family", PACKED + PLAIN)
def test_shared_prompts_equal_transformers_run_a_row_at_a_time(harness, models, family):
    other = models(family, seed=1)
    loop = harness.loop(
        f"model.name={models(family)}", "method=full", "stage=dpo", f"stage.ref_model={other}",
        f"data.path={stage_rows('dpo', 6)}", "train.gradient_checkpointing=true",
    )  # fmt: skip
    means, gradients = compute_loss_and_gradients(loop)
    plain = load_in_fp64(models(family))
    loss = reference.dpo_terms(plain, load_in_fp64(other), loop.batches.at(1))["loss"]
    assert_equal(means["loss"], loss.item())
    assert_equal(gradients, reference.compute_gradients(plain, loss))


def test_a_model_stored_in_bf16_runs_in_fp32_as_transformers_runs_it(harness, models):
    folder = models("gemma2", dtype=torch.bfloat16)  # its embedding scale is a buffer that bf16 would round
    loop = harness.loop(f"model.name={folder}", f"data.path={stage_rows('sft', 8)}")
    expected = reference.sft_loss(load_plain(folder), loop.batches.at(1))
    assert_equal(compute_loss_and_gradients(loop)[0]["loss"], expected.item())


@st.composite
def examples(draw):
    """Up to three sequences from so few tokens that they share starts, or one is the start of another."""
    tokens = st.lists(st.integers(5, 7), max_size=12)
    prompt = draw(tokens)
    sequences = []
    for _ in range(draw(st.integers(1, 3))):
        ids = [*prompt, *draw(tokens), draw(st.integers(5, 7)), 9]
        mask = [False, *draw(st.lists(st.booleans(), min_size=len(ids) - 1, max_size=len(ids) - 1).filter(any))]
        sequences.append(Tokens(np.array(ids, dtype=np.int32), np.array(mask)))
    return Example(tuple(sequences))


@pytest.mark.slow
@pytest.mark.default_cases(2)
@pytest.mark.parametrize("family", ["llama4", "mistral", "gemma2", "mamba", "gpt_oss", "qwen3_5"])
def test_no_sequence_sees_its_neighbours(harness, models, family):
    executor = harness.loop(f"model.name={models(family)}").executor
    plain = load_plain(models(family))

    @given(st.lists(examples(), min_size=1, max_size=3))
    def check(batch):
        with torch.no_grad():
            alone = [reference.token_log_probs(plain, sequence) for row in batch for sequence in row.sequences]
        outputs = executor.run_micro_batch(batch)
        assert_equal(outputs["token_log_probs"], torch.cat(alone))
        assert_equal(outputs["log_probs"], torch.stack([values.sum() for values in alone]))

    check()


@given(
    st.lists(examples(), min_size=1, max_size=12),
    st.integers(1, 80),
    st.sampled_from([PackedCollator(), PackedCollator(shares_prefixes=False), PaddedCollator()]),
)
def test_micro_batches_keep_to_the_budget_and_lose_no_row(batch, budget, layout):
    groups = layout.group(batch, budget)
    assert sorted(id(row) for group in groups for row in group) == sorted(map(id, batch))
    for group in groups:
        assert len(group) == 1 or layout.collate(group, torch.device("cpu")).input_ids.numel() <= budget


def test_a_shared_prompt_is_fed_once_and_nothing_is_padded():
    def sequence(*reply):
        return Tokens(np.array([1, 2, 3, *reply]), np.array([False] * 3 + [True] * len(reply)))

    examples = [Example((sequence(4, 5, 0), sequence(6, 0))), Example((sequence(0),))]
    batch = PackedCollator().collate(examples, torch.device("cpu"))
    assert batch.input_ids.tolist() == [[1, 2, 3, 4, 5, 6, 1, 2, 3]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 4, 3, 0, 1, 2]]


@pytest.mark.parametrize(
    ("method", "family"),
    [("full", "llama"), ("lora", "llama"), ("lora", "gemma2"), ("full", "bloom"), ("lora", "bloom")],
)
def test_logits_exist_only_a_chunk_at_a_time(harness, models, monkeypatch, method, family):
    width = VOCABULARY + 8
    loop = harness.loop(f"model.name={models(family)}", f"method={method}", f"data.path={stage_rows('sft', 8)}")
    whole = compute_loss_and_gradients(loop)
    rows_of_logits = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (width,):
                rows_of_logits.append(result.numel() // width)
            return result

    monkeypatch.setattr(lm_head, "get_chunk_logit_count", lambda **_: 40 * width)
    with Watch():
        chunked = compute_loss_and_gradients(loop)
    assert sum(row.target_count for row in loop.batches.at(1)) > 3 * 40
    assert max(rows_of_logits) == 40
    assert_equal(chunked, whole)


@pytest.mark.slow
def test_the_plain_path_is_announced_with_its_reason(harness, models):
    harness.train(f"model.name={models('mamba')}", "method=full", "train.max_steps=1")
    assert harness.last.out.count("takes the plain, padded path") == 1
    harness.train("train.max_steps=1")
    assert "plain, padded" not in harness.last.out


def test_rows_run_alone_where_the_longest_would_change_the_others(harness, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    folder = save_model(
        tmp_path / "dynamic", "llama", DECODER | {"rope_parameters": rope, "max_position_embeddings": 40}
    )
    rows = f"data.path={stage_rows('sft', 8)}"
    assert harness.loop(f"model.name={folder}", rows, "data.max_length=1024").executor.collator == PaddedCollator(
        alone=True
    )
    assert isinstance(
        harness.loop(f"model.name={folder}", rows, "data.max_length=40").executor.collator, PackedCollator
    )
