"""Describes the model that a checkpoint's weights apply to."""

from harness.models.embedding.policy import EmbeddingPolicy
from harness.models.io.records import CheckpointOrigin
from harness.models.io.writing.adapters import describe_custom_adapter, describe_peft_adapter, is_peft_adapter
from harness.models.policy import Policy


def describe_origin(policy: Policy) -> CheckpointOrigin:
    """Returns the record of the model that a checkpoint's weights apply to."""
    source = policy.source
    added_tokens = {} if source.embedding else policy.tokenizer.added_tokens_decoder
    # The checkpoint replaces a continued adapter, so it must also record what that adapter added.
    unmerged = source.deltas[len(policy.save_info.merged) :]
    expansions = [source.expansion, *(delta.expansion for delta in unmerged)]
    origin: CheckpointOrigin = {
        "name": None if source.scratch_init else source.base.name,
        "revision": source.base.revision,
        "merged": [(delta.repository.name, delta.repository.revision) for delta in policy.save_info.merged],
        "growth": {
            "tokens": [added_tokens[index].content for index in sorted(added_tokens)],
            "layers": sum(each.layers for each in expansions),
            "joining": next((each.vlm.describe() for each in expansions if each.vlm), None),
        },
        "quantization": policy.save_info.quantized_as,
        "is_reward_model": policy.is_reward_model,
        "vocabulary": getattr(policy.config, "vocab_size", None),
        "adapter_config": describe_peft_adapter(policy, source.base) if is_peft_adapter(policy) else None,
        "chat_template": getattr(policy.tokenizer, "chat_template", None),
        "tokenizer": (source.tokenizer.name, source.tokenizer.revision) if source.tokenizer else None,
        "image_options": source.image_options,
        "embedding": policy.describe() if isinstance(policy, EmbeddingPolicy) else None,
    }
    if policy.save_info.custom_adapter:
        origin["custom_adapter"] = describe_custom_adapter(policy, source.base)
    return origin
