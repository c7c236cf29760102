# Does a small model learn more from a tuned teacher than from the teacher's data? Give it your data:
#   harness sweep distillation data.path=chats.jsonl
# The arms' losses are not comparable, so their completions are. Choose an eval.metrics that suits the data.
params:
  data.eval_fraction: 0.1
  eval.metrics: exact_match
steps:
  teacher:
    params: {stage: sft, model.name: HuggingFaceTB/SmolLM2-360M-Instruct}
  student:
    params: {seed: "0,1,2"}
    arms:
      sft: {stage: sft}
      off_policy: {stage: distill, stage.teacher: "${run:teacher}", stage.top_k: 64}
      on_policy: {stage: distill, stage.teacher: "${run:teacher}", stage.on_policy: 1}
    select: {metric: eval/exact_match, mode: max}
