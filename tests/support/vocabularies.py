"""Save text tokenizers that have the ids of Orpheus's and KaniTTS's, and a word list of their own."""

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors


def save_tokenizer(folder, words, specials, bos, eos, custom=0):
    """Save a tokenizer whose only real words are bytes, so that a text's ids are plain. `specials` are by id."""
    spellings = iter(sorted(pre_tokenizers.ByteLevel.alphabet()))
    vocab = {specials.get(at) or next(spellings, f"word{at}"): at for at in range(words)}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(specials.values()))
    backend.add_tokens([AddedToken(f"<custom_token_{at}>") for at in range(custom)])  # not special, as in Orpheus's
    backend.post_processor = processors.TemplateProcessing(f"{specials[bos]} $A", None, [(specials[bos], bos)])
    ends = {"bos_token": specials[bos], "eos_token": specials[eos]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ends).save_pretrained(folder)
    return folder


def save_orpheus_tokenizer(folder):
    specials = {128_000 + at: f"<|reserved_{at}|>" for at in range(256)} | {128_000: "<|begin|>", 128_009: "<|eot_id|>"}
    return save_tokenizer(folder, 128_256, specials, 128_000, 128_009, custom=28_683)


def save_kani_tokenizer(folder):
    return save_tokenizer(folder, 64_400, {0: "<|pad|>", 1: "<|start|>", 2: "<|end|>"}, 1, 2)


def save_small_tokenizer(folder):
    return save_tokenizer(folder, 258, {0: "<s>", 1: "</s>"}, 0, 1)
