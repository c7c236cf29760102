# A mixture of experts.
name: Qwen/Qwen3-30B-A3B-Instruct-2507
