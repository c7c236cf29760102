# Gated: accept its licence on the hub, then `hf auth login`.
name: google/gemma-2-9b-it
