"""The start-up probe checks the table of families, and decides for the families that it does not list."""

from dataclasses import replace

import pytest
import torch

from harness.models import families, policy
from harness.models.packing import attention, capabilities, collate, sequence_layers
from harness.models.packing.collate import PackedCollator, PaddedCollator
from harness.models.packing.probe import ForwardProbe
from tests.support import reference
from tests.support.mocks.mixer_kernels import mock_mixer_kernels
from tests.support.reference import assert_equal
from tests.support.runs import compute_loss_and_gradients
from tests.support.tiny.language_models import DECODER, load_plain, save_model
from tests.support.tiny.rows import stage_rows

LLAMA = families.MODEL_FAMILIES["llama"]


def test_the_run_records_the_path_that_the_probe_chose_for_an_unlisted_family(harness, models):
    run = harness.train(f"model.name={models('ministral')}", "train.max_steps=1")
    assert run.record["forward_path"] == {
        "model_type": "ministral",
        "listed_family": False,
        "packing": True,
        "padding_reason": None,
        "prefix_sharing": True,
        "fused_layers": ["lora", "mlp", "norm"],
    }


def test_the_probe_overrules_a_wrong_row_of_the_table(harness, models, monkeypatch):
    monkeypatch.setitem(attention.UNSUPPORTED_ARGUMENTS, "position_ids", "has a window")
    loop = harness.loop(f"model.name={models('mistral')}")
    assert (loop.executor.collator, loop.forward_path.padding_reason) == (
        PaddedCollator(),
        "its attention has a window",
    )
    with pytest.raises(NotImplementedError, match="has a window"):  # outside the probe, it is an error
        loop.executor.engine.forward(PackedCollator().collate(loop.batches.at(1), torch.device("cpu")))


def test_a_config_key_that_the_family_ignores_changes_nothing(harness, tmp_path, monkeypatch):
    folder = save_model(tmp_path / "odd", "llama", DECODER | {"logit_scale": 3.0})
    monkeypatch.delitem(families.MODEL_FAMILIES, "llama")
    assert harness.loop(f"model.name={folder}").executor.collator == PackedCollator()


def test_a_model_whose_head_cannot_run_apart_computes_its_own_logits(harness, models, monkeypatch, capsys):
    monkeypatch.setattr(policy, "compute_logits", lambda lm, hidden: 2 * lm.lm_head(hidden))
    loop = harness.loop("method=full")
    assert loop.executor.collator == PaddedCollator(uses_own_logits=True)
    assert "computes the logits of all positions" in "".join(capsys.readouterr())
    plain = load_plain(models())
    expected = reference.compute_gradients(plain, reference.sft_loss(plain, loop.batches.at(1)))
    assert_equal(compute_loss_and_gradients(loop)[1], expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_leak_between_rows_is_found_where_the_comparison_would_allow_it(harness, models, monkeypatch, precision):
    job = (f"model.name={models('qwen3_5')}", f"train.precision={precision}")
    assert harness.loop(*job).executor.collator == PackedCollator(shares_prefixes=False)
    monkeypatch.setattr(sequence_layers, "_run_each_sequence", lambda run, hidden, *_: run(hidden))
    monkeypatch.setattr(ForwardProbe, "_compare", lambda *_: None)
    assert "changing one packed row moves" in harness.loop(*job).forward_path.padding_reason


@pytest.mark.parametrize("keeps_rows_apart", [True, False])
def test_a_hybrid_model_uses_its_kernels_if_they_keep_the_rows_apart(harness, models, monkeypatch, keeps_rows_apart):
    job = (f"model.name={models('qwen3_5')}", "method=full")
    expected = compute_loss_and_gradients(harness.loop(*job, "model.fast_path=false"))
    monkeypatch.setattr(capabilities, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(sequence_layers, "find_spec", lambda name: True)
    with mock_mixer_kernels(keeps_rows_apart) as rows_by_call:
        loop = harness.loop(*job, "train.micro_batch_tokens=4000")
        rows_by_call.clear()
        assert_equal(compute_loss_and_gradients(loop), expected)
    assert loop.executor.collator == PackedCollator(shares_prefixes=False)
    assert rows_by_call == ([8] if keeps_rows_apart else [1] * 8)


def test_on_a_gpu_a_missing_kernel_is_named(harness, models, monkeypatch, capsys):
    monkeypatch.setattr(capabilities, "KERNEL_DEVICES", ("cpu",))
    harness.loop(f"model.name={models('qwen3_5')}")
    assert "pip install causal-conv1d flash-linear-attention" in "".join(capsys.readouterr())


def test_what_the_table_does_not_permit_is_not_used(harness, monkeypatch):
    monkeypatch.setitem(
        families.MODEL_FAMILIES, "llama", replace(LLAMA, prefix_sharing=False, fused_norm=False, layer_norms=None)
    )
    path = harness.train("train.max_steps=1").record["forward_path"]
    assert (path["packing"], path["prefix_sharing"], path["fused_layers"]) == (True, False, ["lora", "mlp"])


def test_where_sharing_a_prefix_changes_the_outputs_sequences_are_packed_without_it(harness, models, monkeypatch):
    build_prefix_tree = collate.build_prefix_tree

    def with_wrong_positions(sequences):
        tree = build_prefix_tree(sequences)
        return tree._replace(nodes=[node._replace(start=0) for node in tree.nodes])

    monkeypatch.setattr(collate, "build_prefix_tree", with_wrong_positions)
    other = models(seed=1)
    loop = harness.loop("method=full", "stage=dpo", f"stage.ref_model={other}", f"data.path={stage_rows('dpo', 6)}")
    assert loop.executor.collator == PackedCollator(shares_prefixes=False)
    plain = load_plain(models())
    loss = reference.dpo_terms(plain, load_plain(other), loop.batches.at(1))["loss"]
    assert_equal(compute_loss_and_gradients(loop)[1], reference.compute_gradients(plain, loss))


def test_gemma_4_trains_although_its_layers_differ_in_width(harness, models):
    run = harness.train(f"model.name={models('gemma4')}", "train.max_steps=1")
    assert run.record["status"] == "finished" and run.record["forward_path"]["packing"]
