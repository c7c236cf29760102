# It is stored in FP8, and is dequantized to bf16.
name: mistralai/Ministral-3-8B-Instruct-2512
