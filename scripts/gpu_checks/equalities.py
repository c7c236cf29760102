"""Checks every method, stage and precision against the baseline, and a resumed run against an uninterrupted one."""

from functools import partial

from gpu_checks.jobs import STEPS, TOLERANCES, assert_close_runs, select_cases, train_baseline, train_case

METHODS = (
    "full", "freeze", "llama_pro", "lora", "dora", "rslora", "pissa", "loraplus", "galore method.rank=4",
    "badam method.switch_interval=1", "unfreeze method.step=2", "vera", "ia3", "oft", "adalora", "lora_fa",
    "lokr", "miss", "peft method.type=loha",
    "continual_backprop method.sample_interval=1 method.replace_interval=3 method.maturity=0 method.rate=0.02",
)  # fmt: skip
CASES = [
    "mistral dpo method=lora train.gradient_checkpointing=true",  # with a sliding window, and shared prompts
    "llama_wide sft method=qlora",
    "llama_wide sft method=full optimizer=paged_adamw_8bit",
    *(f"llama sft method={method}" for method in METHODS),
    *(f"llama {stage} method=lora" for stage in ("pt", "rm", "kto", "ppo", "grpo", "distill")),
    "llama distill method=full stage.top_k=8 stage.loss=jsd",
    "llama pt method=full stage.stream_length=117 stage.chunk_length=16 model.transfer.down_alpha=0.5",
    "gpt2 dpo method=full",
    "llama+clip dpo method=lora model.vision.aspect=anyres model.vision.merge=spatial_unpad",
    "llama+siglip sft method=full method.parts.tower=full",
    "llama+dinov2 sft method=connector",
    "bert embed method=full stage.scale=3",
    "modernbert embed method=lora stage.scale=3",  # with a bidirectional sliding window
    "gemma2 sft method=lora",
    "mixtral sft method=full model.router_loss=0.1",
    "llama_wide sft method=qlora model.quantization.bits=8",
    *(f"llama sft method=full optimizer={name}" for name in ("adamw_8bit", "adafactor", "muon")),
]
RESUME_TOLERANCE = 0.01  # a GPU sums in no fixed order


def list_checks(device, small):
    for case in select_cases(CASES, small):
        for precision in TOLERANCES:
            yield f"{case}, {precision}", partial(_compare, case, device, precision)


def _compare(case, device, precision):
    overrides = (f"engine.device={device}", f"train.precision={precision}")
    run = train_case(case, *overrides)
    differences = {}
    # In half precision, rounding flips sampled tokens. On a GPU, LLM.int8 also rounds its inputs.
    if precision == "fp32" or case.split()[1] not in ("ppo", "grpo"):
        tolerance = TOLERANCES["bf16" if "bits=8" in case else precision]
        amplifies_rounding = precision != "fp32" or any(word in case for word in ("galore", "pissa", "muon", "8bit"))
        steps = 1 if amplifies_rounding else STEPS
        differences["baseline"] = assert_close_runs(tolerance, run, train_baseline(case), steps)
    resumed = train_case(case, *overrides, f"run.resume={run.checkpoint(STEPS - 1)}")
    differences["resumed"] = assert_close_runs(0 if device == "cpu" else RESUME_TOLERANCE, resumed, run)
    return differences
