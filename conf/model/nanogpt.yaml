# A new GPT-2 of 0.8M parameters that reads characters: the size of nanoGPT's recipe for CPUs.
name: scratch:gpt2
tokenizer: char
config:
  n_layer: 4
  n_head: 4
  n_embd: 128
  n_positions: 64
  activation_function: gelu
  resid_pdrop: 0.0
  embd_pdrop: 0.0
  attn_pdrop: 0.0
