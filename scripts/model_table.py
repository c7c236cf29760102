"""Checks every causal and image-text family of the installed transformers, and writes docs/reference/models.md.

Each family is shrunk to a few narrow layers with random weights. The loss and the gradient of one `sft` step under
`method=full` are then compared with those of the model's own forward pass, run on one row at a time.
"""

import argparse
import os
import re
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY))

import torch  # noqa: E402
import transformers  # noqa: E402
from transformers.models.auto import modeling_auto  # noqa: E402

from harness.core.errors import CannotPlanError, UserError  # noqa: E402
from harness.distributed.context import DistContext  # noqa: E402
from harness.distributed.devices import DeviceSpec  # noqa: E402
from harness.models.moe.experts import get_expert_stacks  # noqa: E402
from harness.models.tiny_model import get_auto_class, shrink_config  # noqa: E402
from harness.models.vlm.families import VLM_FAMILIES  # noqa: E402
from harness.tracking.console import setup_logging  # noqa: E402
from harness.training.memory.plan import MemoryPlanner  # noqa: E402
from harness.training.setup.build import build_trainer  # noqa: E402
from harness.training.setup.prepare_model import prepare_model  # noqa: E402
from harness.training.setup.run_spec import load_run_spec  # noqa: E402
from harness.training.signals import SignalHandler  # noqa: E402
from tests.support import reference  # noqa: E402
from tests.support.runs import compose_settings, compute_loss_and_gradients, select_by_key, tiny  # noqa: E402
from tests.support.tiny.any_family import make_config, randomise  # noqa: E402
from tests.support.tiny.language_models import make_tokenizer  # noqa: E402
from tests.support.tiny.rows import stage_rows  # noqa: E402

PAGE = REPOSITORY / "docs" / "reference" / "models.md"
TOLERANCE = 1e-4
"""The largest error of a gradient's entry, as a fraction of the largest entry."""
FAULTS = ("wrong", "traceback")
INTRODUCTION = """# Model families

`python scripts/model_table.py` writes this page, here for transformers {version}. It shrinks each causal and image-text
family to a few narrow layers with random weights, and trains one `sft` step under `method=full` in fp32, on a CPU. The
loss and the gradient must equal those of the model's own forward pass on one row at a time, to {tolerance:g} of the
gradient's largest entry. It also runs a step under LoRA, and plans the memory of both. Of an image-text family, the
language model is trained on text.

A family is named by the `model_type` in its `config.json`. A star marks a mixture of experts whose experts take
[LoRA and quantization](../guides/models.md#mixtures-of-experts). [Packing](../concepts/packing.md) explains the paths.
[Vision-language models](../guides/vision.md) has the families that train on images, which are not listed here.
"""
SECTIONS = {
    "packed": "Packed",
    "padded": "Padded",
    "refused": "Refused before training",
    "unchecked": "Not checked",
}
UNCHECKED = (
    "No small model could be built from the default config of these families. A real one goes through the same "
    "start-up probe as any other, and `harness verify` checks it where its own config can be shrunk."
)


class Outcome(NamedTuple):
    """What became of one family."""

    family: str
    status: str
    detail: str = ""
    has_experts: bool = False


def list_families():
    names = [
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ]
    return sorted(set(names) - set(VLM_FAMILIES))


def check_family(family):
    """Returns the family's outcome. It writes into the working folder."""
    folder = Path(family).absolute()
    try:
        plain = _make_tiny_model(family, folder)
    except Exception as error:
        return Outcome(family, "unchecked", " ".join(str(error).split())[:200])
    try:
        return _compare(family, folder, plain)
    except UserError as error:
        reason = (
            str(error).replace(str(folder), "it").removeprefix("model.name: ").removeprefix("it cannot be trained: ")
        )
        return Outcome(family, "refused", re.split(r"\. (?:Name|Use)| \(", reason)[0])
    except Exception:
        return Outcome(family, "traceback", traceback.format_exc())


def _make_tiny_model(family, folder):
    """Saves it in the class in which it is published, and returns it as transformers loads it for text."""
    config = shrink_config(make_config(family), dropout=False)
    is_image_text = family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto_class = transformers.AutoModelForImageTextToText if is_image_text else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    randomise(auto_class.from_config(config, dtype=torch.float32)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    plain = get_auto_class(config).from_pretrained(folder, attn_implementation="eager").eval()
    # A RuntimeError means that the sizes do not fit. These mean that it needs other inputs, which the harness refuses.
    with torch.no_grad(), suppress(TypeError, ValueError, AttributeError):
        plain(input_ids=torch.arange(16)[None], use_cache=False)
    return plain


def _run_step(folder, method):
    """Returns the runtime, and one step's metrics and gradients. It also plans the run, as is done on a GPU."""
    job = (f"method={method}", f"data.path={stage_rows('sft', 3)}", "train.micro_batch_tokens=4000", "run.dir=unused")
    ranks = DistContext(torch.device("cpu"))
    spec = load_run_spec(compose_settings(*select_by_key(tiny(folder, *job))))
    runtime = build_trainer(prepare_model(spec, ranks), SignalHandler(ranks)).runtime
    with suppress(CannotPlanError):
        assert MemoryPlanner(spec).plan(spec.settings, DeviceSpec(1, 2**36, are_gpus=True)).fits
    with runtime.engine.policy.without_dropout():
        return runtime, *compute_loss_and_gradients(runtime)


def _compare(family, folder, plain):
    runtime, metrics, gradients = _run_step(folder, "full")
    with suppress(UserError):  # LoRA may be refused for a family that trains in full
        _, with_lora, _ = _run_step(folder, "lora")
        if abs(with_lora["loss"] / metrics["loss"] - 1) > TOLERANCE:
            return Outcome(family, "wrong", "a new LoRA adapter changes the loss")
    loss = reference.sft_loss(plain, runtime.batches.at(1))
    expected = {name: value for name, value in reference.compute_gradients(plain, loss).items() if value is not None}
    largest = max(value.abs().max() for value in expected.values())
    errors = [(gradients.get(name, 0) - expected.get(name, 0)).abs().max() / largest for name in gradients | expected]
    error = float(torch.stack([*errors, (metrics["loss"] / loss.detach() - 1).abs()]).max())
    if not error <= TOLERANCE:
        return Outcome(family, "wrong", f"the error is {error:.2g}")
    has_experts = bool(get_expert_stacks(runtime.engine.policy.lm))
    return Outcome(family, *_describe_path(runtime.forward_path), has_experts)


def _describe_path(path):
    if not path.padding_reason:
        return "packed", "with shared prefixes" if path.collator.shares_prefixes else "without shared prefixes"
    reason = re.sub(r" by [\d.e+-]+$| \(.*\)$", "", path.padding_reason)
    return "padded", f"{reason}, and it computes all its logits" if path.collator.uses_own_logits else reason


def render_page(outcomes):
    lines = [INTRODUCTION.format(version=transformers.__version__, tolerance=TOLERANCE)]
    for status, title in SECTIONS.items():
        own = [outcome for outcome in outcomes if outcome.status == status]
        lines += [f"## {title} ({len(own)})", ""]
        if status == "unchecked":
            lines += [UNCHECKED, "", _list_names(own), ""]
            continue
        lines += [f"| {'How' if status == 'packed' else 'Why'} | Families |", "|---|---|"]
        for detail in sorted({outcome.detail for outcome in own}):
            names = _list_names(outcome for outcome in own if outcome.detail == detail)
            lines.append(f"| {detail[0].upper()}{detail[1:]} | {names} |")
        lines.append("")
    return "\n".join(lines)


def _list_names(outcomes):
    return ", ".join(f"`{outcome.family}`" + "\\*" * outcome.has_experts for outcome in outcomes)


def _check_in_new_folder(family):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["HARNESS_CACHE"] = f"{folder}/cache"
        return check_family(family)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="check only these, and leave the page as it is")
    options = parser.parse_args()
    setup_logging(muted=True)
    torch.set_num_threads(1)
    outcomes = []
    with ProcessPoolExecutor() as processes:
        for outcome in processes.map(_check_in_new_folder, options.families or list_families()):
            print(f"{outcome.status:10}{outcome.family}  {outcome.detail}", flush=True)
            outcomes.append(outcome)
    if faults := [outcome.family for outcome in outcomes if outcome.status in FAULTS]:
        sys.exit(f"These families are neither right nor refused: {', '.join(faults)}")
    if not options.families:
        PAGE.write_text(render_page(outcomes), encoding="utf-8")


if __name__ == "__main__":
    main()
