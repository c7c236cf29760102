"""The configs of large published models, without weights, for planning and for counting on fake tensors."""

from transformers import AutoConfig

from tests.support.tiny.language_models import make_tokenizer

LLAMA_70B = {
    "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
    "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072,
}  # fmt: skip
LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
GEMMA2_9B = {
    "hidden_size": 3584, "intermediate_size": 14336, "num_hidden_layers": 42, "num_attention_heads": 16,
    "num_key_value_heads": 8, "head_dim": 256, "vocab_size": 256000,
}  # fmt: skip
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
QWEN3_30B_A3B = {
    "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "vocab_size": 151936,
}  # fmt: skip
LARGE_MODELS = {
    "Llama 8B": ("llama", LLAMA_8B),
    "Llama 70B": ("llama", LLAMA_70B),
    "Gemma 2 9B": ("gemma2", GEMMA2_9B),
    "gpt-oss-20b": ("gpt_oss", GPT_OSS_20B),
    "Qwen3-30B-A3B": ("qwen3_moe", QWEN3_30B_A3B),
    "Qwen3.5-9B": ("qwen3_5_text", {"num_hidden_layers": 32}),  # whose sizes are the config's defaults
}


def save_large_config(folder, name, layers=None):
    """Writes the config, perhaps with fewer layers, and the tests' tokenizer."""
    kind, options = LARGE_MODELS[name]
    AutoConfig.for_model(
        kind, **options | {"num_hidden_layers": layers or options["num_hidden_layers"]}
    ).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
