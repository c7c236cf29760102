# GPT-2's token ids: NVIDIA's ClimbMix. It is very large, and all the files that data.files matches are downloaded.
path: nvidia/Nemotron-ClimbMix
files: ["*.parquet"]
columns:
  input_ids: tokens
