# Which connector? Only it trains, at two rates. The tower is frozen, so the first member's features serve them all.
params:
  model: tinyllava
  method: connector
  model.connector: linear,mlp2x_gelu,resampler,qformer
  optimizer.lr: 2e-4,1e-3
  data.eval_fraction: 0.1
  schedule.warmup: 0.03
  seed: 0,1,2
select: {metric: eval/loss, mode: min}
