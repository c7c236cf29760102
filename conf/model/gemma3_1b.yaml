# Gated: accept its licence on the hub, then `hf auth login`.
name: google/gemma-3-1b-it
