# A mixture of experts. It is stored in MXFP4, and is dequantized to bf16.
name: openai/gpt-oss-20b
