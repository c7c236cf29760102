# PEFT's comparison of methods: train Llama 3.2 3B on MetaMathQA, and test it on GSM8K's 1,319 problems.
# NOT YET RUN. It needs a GPU cluster: harness sweep metamathqa cluster=slurm cluster.gpus_per_node=1
#
# The model, data, prompt, steps, batch size, schedule and LoRA's size are those of method_comparison/MetaMathQA in
# PEFT's repository. Unlike there, each arm's learning rate is tuned, there are three seeds, the loss covers only the
# completion, the prompt stands in the `plain` chat template, and long examples are dropped by their tokens.
# MetaMathQA rewrites GSM8K's training problems, so the validation scores are higher than the test scores.
params:
  model.name: meta-llama/Llama-3.2-3B  # gated: accept its licence on the hub, then `hf auth login`
  model.chat_template: plain
  data.sources.metamath.path: meta-math/MetaMathQA
  data.sources.metamath.columns.prompt: query
  data.sources.metamath.columns.completion: response
  data.eval_source.path: openai/gsm8k
  data.eval_source.config: main
  data.eval_source.fraction: 0.04
  data.test_path: https://huggingface.co/datasets/openai/gsm8k/resolve/main/main/test-00000-of-00001.parquet
  data.prompt_template: "'Question: {prompt} Think step by step.'"
  data.max_length: 768
  data.overlong: drop
  train.max_steps: 5000
  train.batch_size: 4
  train.keep_checkpoints: 1
  schedule.warmup: 0.1
  optimizer.weight_decay: 0.1
  eval.metrics: exact_number
  eval.max_new_tokens: 300
  eval.at_start: false
arms:
  lora: {method: lora, method.rank: 32, method.target: [q_proj, v_proj]}
  dora: {method: dora, method.rank: 32, method.target: [q_proj, v_proj]}
  lora_fa: {method: lora_fa, method.rank: 32, method.target: [q_proj, v_proj]}
  adalora: {method: adalora, method.options.init_r: 64, method.options.target_r: 32, method.target: [q_proj, v_proj]}
  lokr: {method: lokr, method.options.r: 32, method.target: [q_proj, v_proj]}
  miss: {method: miss, method.options.r: 64, method.target: [q_proj, v_proj]}
  oft: {method: oft, method.target: [q_proj, v_proj]}
  vera: {method: vera, method.target: [q_proj, v_proj]}
  ia3: {method: ia3}
  full: {method: full}
tune: {key: optimizer.lr}
score_untuned: true
select: {metric: eval/exact_number}
