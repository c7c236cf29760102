# Gated: accept its licence on the hub, then `hf auth login`.
name: meta-llama/Llama-3.3-70B-Instruct
