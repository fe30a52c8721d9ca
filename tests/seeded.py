"""Real model classes with seeded weights, for tests and benchmarks. Their outputs mean nothing."""

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

TINY_MIMI = {
    "num_filters": 4,
    "hidden_size": 32,
    "upsample_groups": 32,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "codebook_dim": 16,
    "vector_quantization_hidden_dimension": 16,
    "codebook_size": 64,
    "num_quantizers": 8,
}


def babble(seconds, rate):
    """A wandering tone in noise, at a wandering level."""
    rng = np.random.default_rng(1)
    count = int(seconds * rate)

    def wander(low, high):
        return np.geomspace(low, high, 100)[rng.integers(100, size=count // 1000 + 1)].repeat(1000)[:count]

    tone = np.sin(2 * np.pi * np.cumsum(wander(90, 4000)) / rate)
    return torch.tensor(wander(0.003, 0.3) * (tone + wander(0.01, 0.5) * rng.normal(size=count)), dtype=torch.float32)


def stir(model):
    """Keep the signal's scale from layer to layer, and leave no bias at zero, so that a wrong padding shows."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")
        elif name.endswith("bias"):
            weight.uniform_(-0.004, 0.004)
        elif name.endswith("scale"):
            weight.uniform_(0.05, 0.15)


def draw_codes(latents, size):
    """Codes spread as the latents [frames, width] are, and what is left of those after quantizing.

    A new model's codebooks are zeros, so every token would be 0 and any comparison would pass.
    """
    # Each code blends many frames. Codes near single frames would leave so little over that the last codebooks
    # shrink to rounding noise, where transformers does not even agree with itself.
    blends = latents[torch.randint(len(latents), (2, 16, size))].mean(dim=1)
    codes = latents.mean(dim=0) + blends[0] - blends[1]
    return codes, latents - codes[torch.cdist(latents, codes).argmin(dim=1)]


def input_of(module, run):
    seen = []
    with module.register_forward_pre_hook(lambda _module, inputs: seen.append(inputs[0])):
        run()
    return seen[0]


@torch.no_grad()
def save_mimi(folder, **config):
    torch.manual_seed(0)
    model = transformers.MimiModel(transformers.MimiConfig(**config)).eval()
    stir(model)
    quantizers = list(model.quantizer.children())
    latents = input_of(quantizers[0].input_proj, lambda: model.encode(babble(16, 24_000)[None, None], num_quantizers=1))
    for quantizer in quantizers:
        residual = quantizer.input_proj(latents)[0].T
        for layer in quantizer.layers:
            codes, residual = draw_codes(residual, model.config.codebook_size)
            layer.codebook.embed_sum.copy_(codes * layer.codebook.cluster_usage.uniform_(0.5, 2)[:, None])
    model.save_pretrained(folder)
    return folder


def save_clap(folder):
    torch.manual_seed(0)
    letters = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    tokenizer = transformers.RobertaTokenizer(vocab={letter: at for at, letter in enumerate(letters)}, merges=[])
    text = {"vocab_size": len(letters), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    audio = {"patch_embeds_hidden_size": 8, "hidden_size": 64, "depths": [1] * 4, "num_attention_heads": [1, 2, 2, 4]}
    config = transformers.ClapConfig(
        text_config=text | {"intermediate_size": 48}, audio_config=audio, projection_dim=24
    )
    model = transformers.ClapModel(config)
    with torch.no_grad():
        stir(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    transformers.ClapFeatureExtractor(truncation="rand_trunc", frequency_min=50).save_pretrained(folder)
    return folder
