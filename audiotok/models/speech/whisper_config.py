"""Read what a Whisper model's config files say about its languages and attention heads, without loading the model.

A *generation config* here is the model's config.json and generation_config.json, merged into one dict.
"""

from audiotok.models.checkpoints import Checkpoint, ModelConfig

MULTILINGUAL_VOCAB_SIZE = 51_865  # An English-only model has fewer tokens.


def read_generation_config(checkpoint: Checkpoint) -> ModelConfig:
    return checkpoint.config | checkpoint.read_json("generation_config.json")


def is_multilingual(generation_config: ModelConfig) -> bool:
    has_multilingual_size = generation_config.get("vocab_size", MULTILINGUAL_VOCAB_SIZE) >= MULTILINGUAL_VOCAB_SIZE
    return bool(generation_config.get("is_multilingual", has_multilingual_size))


def alignment_heads(generation_config: ModelConfig) -> list[tuple[int, int]]:
    """Return the (layer, head) pairs whose cross-attention follows the speech, or an empty list if none are named.

    A distilled model may still list the heads of the larger model that it came from. That list is of no use.
    """
    heads = [(layer, head) for layer, head in generation_config.get("alignment_heads") or []]
    layer_count = generation_config.get("decoder_layers", 0)
    head_count = generation_config.get("decoder_attention_heads", 0)
    all_exist = all(layer < layer_count and head < head_count for layer, head in heads)
    return heads if all_exist else []


def upper_heads(generation_config: ModelConfig) -> list[tuple[int, int]]:
    """Return every (layer, head) in the decoder's upper half. OpenAI uses these if a model has no alignment heads."""
    layer_count = generation_config["decoder_layers"]
    head_count = generation_config["decoder_attention_heads"]
    return [(layer, head) for layer in range(layer_count // 2, layer_count) for head in range(head_count)]
