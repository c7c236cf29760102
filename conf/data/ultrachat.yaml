# Chat: UltraChat 200k, by OpenBMB, filtered by Hugging Face H4.
path: HuggingFaceH4/ultrachat_200k
split: train_sft
max_length: 2048
on_invalid: skip
