# Gated: accept its licence on the hub, then `hf auth login`.
name: meta-llama/Llama-3.1-8B-Instruct
