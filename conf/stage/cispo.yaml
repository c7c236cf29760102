# CISPO: the ratio only weights a token's gradient, up to a cap.
name: grpo
surrogate: cispo
