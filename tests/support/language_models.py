"""The tests of the `lm` export share these functions."""

import pyarrow.parquet as pq
import torch
import transformers


def lm(tokenizer, to="out", **options):
    """Return a recipe's settings for one `lm` export."""
    return {"format": "lm", "tokenizer": tokenizer, "to": to, **options}


def rows(corpus, folder="out"):
    """Return the training rows that an `lm` export wrote."""
    return pq.read_table(corpus.root / folder / "train-00000.parquet").to_pylist()


def llama(vocabulary):
    """Return a tiny Llama with seeded weights, for a vocabulary of this size."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))
