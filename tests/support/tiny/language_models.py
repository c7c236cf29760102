"""Small random models and a tokenizer of our own, so that no test needs a download."""

import functools
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from harness.data.settings import DEMO_FOLDER

VOCABULARY = 400
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    # Large enough that attention matters, so that a leak between rows shows.
    "initializer_range": 0.2,
}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "initializer_range": 0.2}
SHARED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 0,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,  # narrower than the keys, as in the published models
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
GEMMA4 = {
    "global_head_dim": 16,
    "vocab_size_per_layer_input": VOCABULARY + 8,
    "hidden_size_per_layer_input": 8,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "initializer_range": 0.1,  # with larger weights, its recurrence magnifies rounding
}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Its chunks and its steps of the query scale are shorter than a row, and its second layer has no rotary embedding.
LLAMA4 = {
    "num_local_experts": 4, "intermediate_size_mlp": 48, "attention_chunk_size": 10, "floor_scale": 6,
    "no_rope_layers": [1, 0], "attn_scale": 0.5,
}  # fmt: skip
NEMOTRON_H = {
    "layers_block_type": ["mamba", "attention", "moe"], "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1,
    "ssm_state_size": 4, "chunk_size": 16, "n_routed_experts": 4, "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16, "num_hidden_layers": 3,
}  # fmt: skip
GRANITE_HYBRID = {
    "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16,
    "num_local_experts": 4, "shared_intermediate_size": 16,
}  # fmt: skip
FAMILIES = {
    "llama": ("llama", DECODER),
    "llama_tied": ("llama", DECODER | {"tie_word_embeddings": True, "attention_bias": True}),
    "llama_deep": ("llama", DECODER | {"num_hidden_layers": 4}),
    # Its rows are whole blocks of a 4-bit layer, and its MLP is large enough for a paged optimizer to page.
    "llama_wide": (
        "llama",
        DECODER | {"hidden_size": 128, "intermediate_size": 1024, "head_dim": 32, "initializer_range": 0.1},
    ),
    "llama_terse": ("llama", DECODER | {"eos_token_id": list(range(0, VOCABULARY, 5))}),
    "llama_dropout": ("llama", DECODER | {"attention_dropout": 0.2}),
    "qwen": ("qwen2", DECODER | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", DECODER),
    "mistral": ("mistral", DECODER | {"sliding_window": 7}),
    "gemma2": (
        "gemma2",
        DECODER | {"sliding_window": 7, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "gpt2": ("gpt2", GPT2 | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "gpt2_dropout": ("gpt2", GPT2),
    "mixtral": ("mixtral", DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "phimoe": ("phimoe", DECODER | {"num_local_experts": 4}),
    "glm_moe": ("glm4_moe", DECODER | SHARED_EXPERTS),
    "deepseek": ("deepseek_v3", DECODER | SHARED_EXPERTS | LATENT_ATTENTION),
    "granite": ("granite", DECODER | {"logits_scaling": 4.0}),
    "gemma4": ("gemma4_text", DECODER | WINDOWED | GEMMA4),
    "gpt_oss": ("gpt_oss", DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7}),
    "llama4": ("llama4_text", DECODER | LLAMA4),
    "qwen3_moe": ("qwen3_moe", DECODER | ROUTED | {"mlp_only_layers": [0]}),
    "qwen3_5": ("qwen3_5_text", DECODER | LINEAR_ATTENTION),
    "qwen3_next": ("qwen3_next", DECODER | LINEAR_ATTENTION | ROUTED | {"shared_expert_intermediate_size": 16}),
    "nemotron_h": ("nemotron_h", DECODER | NEMOTRON_H),
    "granite_hybrid": ("granitemoehybrid", DECODER | GRANITE_HYBRID),
    "ministral": ("ministral", DECODER | WINDOWED),  # which the table of families does not list
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}),
    "mamba": ("mamba", {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "lfm2": ("lfm2", DECODER | {"layer_types": ["conv", "full_attention"]}),
}


@functools.cache
def _rules():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|im_end|>", "<|im_start|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([(DEMO_FOLDER / "chat.jsonl").read_text(encoding="utf-8")], trainer)
    return tokenizer.to_str()


def make_tokenizer(template=CHATML, *, adds_bos=False, eos="<|im_end|>"):
    """Its pad token is its end token, which is what breaks masks that go by id."""
    rules = Tokenizer.from_str(_rules())
    if adds_bos:
        rules.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=rules, eos_token=eos, pad_token=eos, bos_token="<s>", chat_template=template
    )


def save_model(folder, kind, options, *, seed=0, dtype=torch.float32):
    tokens = {"vocab_size": VOCABULARY + 8, "bos_token_id": 2, "eos_token_id": 0, "pad_token_id": None}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **tokens | options))
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


class TinyModels:
    def __init__(self, folder):
        self._folder = Path(folder)

    def __call__(self, family="llama", *, seed=0, dtype=torch.float32):
        folder = self._folder / f"{family}-{seed}-{str(dtype).removeprefix('torch.')}"
        return folder if folder.exists() else save_model(folder, *FAMILIES[family], seed=seed, dtype=dtype)


def load_plain(folder):
    """As a user would, with nothing of ours."""
    from peft import AutoPeftModelForCausalLM

    loader = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    return loader.from_pretrained(str(folder), dtype=torch.float32, attn_implementation="eager").eval()
