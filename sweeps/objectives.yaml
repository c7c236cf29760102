# Which policy-gradient objective learns fastest? Give it your prompts and rewards:
#   harness sweep objectives data.path=prompts.jsonl stage.rewards=math
# With one update for each batch, every ratio is 1 and most objectives coincide. So all arms have four.
params:
  stage.mini_batches: 4
  train.batch_size: 16
  data.eval_fraction: 0.1
arms:
  grpo: {stage: grpo}
  dapo: {stage: dapo}
  dr_grpo: {stage: dr_grpo}
  gspo: {stage: gspo}
  cispo: {stage: cispo}
  sapo: {stage: sapo}
  rloo: {stage: rloo}
tune: {key: optimizer.lr} # the objectives scale their gradients differently
select: {metric: eval/reward, mode: max}
