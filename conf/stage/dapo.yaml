# DAPO: a higher upper clip, dynamic sampling, and a penalty on completions near the length limit.
name: grpo
clip_high: 0.28
dynamic_sampling: true
mask_truncated: true
overlong_buffer: 0.2
