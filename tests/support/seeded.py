"""Save real model classes with seeded weights, for tests and benchmarks. Their outputs mean nothing."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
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
    """Return a wandering tone in noise, at a wandering level."""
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
    """Return codes that are spread as the latents [frames, width] are, and the residual after quantizing.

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
def save_mimi(folder, seconds=16, **config):
    torch.manual_seed(0)
    model = transformers.MimiModel(transformers.MimiConfig(**config)).eval()
    stir(model)
    quantizers = list(model.quantizer.children())
    latents = input_of(
        quantizers[0].input_proj, lambda: model.encode(babble(seconds, 24_000)[None, None], num_quantizers=1)
    )
    for quantizer in quantizers:
        residual = quantizer.input_proj(latents)[0].T
        for layer in quantizer.layers:
            codes, residual = draw_codes(residual, model.config.codebook_size)
            layer.codebook.embed_sum.copy_(codes * layer.codebook.cluster_usage.uniform_(0.5, 2)[:, None])
    model.save_pretrained(folder)
    return folder


def save_qwen3(folder, mimi):
    """Save a Mimi's encoder, laid out as Qwen3-TTS's tokenizer."""
    folder.mkdir(parents=True)
    tensors = load_file(mimi / "model.safetensors")
    own = {f"encoder.{name}": it for name, it in tensors.items() if not name.startswith(("decoder", "upsample"))}
    save_file(own | {"decoder.pre_conv.conv.weight": torch.zeros(1)}, folder / "model.safetensors")
    encoder = json.loads((mimi / "config.json").read_text())
    used = min(encoder["num_quantizers"] - 1, 16)
    config = {"model_type": "qwen3_tts_tokenizer_12hz", "encoder_config": encoder, "encoder_valid_num_quantizers": used}
    (folder / "config.json").write_text(json.dumps(config))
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


def _fill_codebooks(model, codebooks, rate):
    """`codebooks` are transformers' EnCodec-style ones, in the order of their residual chain."""
    latents = []
    codebooks[0].quantize = lambda steps: latents.append(steps) or steps.new_zeros(len(steps), dtype=torch.long)
    model.encode(babble(4, rate)[None, None])
    del codebooks[0].quantize
    [residual] = latents
    for codebook in codebooks:
        codes, residual = draw_codes(residual, len(codebook.embed))
        codebook.embed.copy_(codes)


@torch.no_grad()
def save_encodec(folder, **config):
    torch.manual_seed(0)
    sizes = {"num_filters": 4, "hidden_size": 16, "codebook_size": 64, "target_bandwidths": [0.9, 1.8]}
    model = transformers.EncodecModel(transformers.EncodecConfig(**sizes | config)).eval()
    stir(model)
    for name, gain in model.named_parameters():
        if name.endswith("original0"):
            gain.uniform_(0.8, 1.2)
    _fill_codebooks(model, [layer.codebook for layer in model.quantizer.layers], 24_000)
    model.save_pretrained(folder)
    return folder


_TINY_DAC = {"encoder_hidden_size": 2, "decoder_hidden_size": 32, "downsampling_ratios": [2, 4, 5, 8]}


def _stir_all_but_snakes(model):
    stir(model)
    for name, alpha in model.named_parameters():
        if name.endswith("alpha"):
            alpha.uniform_(0.5, 1.5)


@torch.no_grad()
def save_dac(folder):
    torch.manual_seed(0)
    model = transformers.DacModel(transformers.DacConfig(**_TINY_DAC, n_codebooks=4, codebook_size=64)).eval()
    _stir_all_but_snakes(model)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def save_xcodec(folder):
    torch.manual_seed(0)
    hubert = {"model_type": "hubert", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    hubert |= {"intermediate_size": 16, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
    dac = _TINY_DAC | {"model_type": "dac", "downsampling_ratios": [8, 5, 4, 2], "hidden_size": 16}
    config = transformers.XcodecConfig(
        acoustic_model_config=dac, semantic_model_config=hubert, codebook_size=64, target_bandwidths=[0.6, 1.2]
    )
    model = transformers.XcodecModel(config).eval()
    _stir_all_but_snakes(model)
    _fill_codebooks(model, [layer.codebook for layer in model.quantizer.quantizers], 16_000)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def save_whisper(folder, ends=True, languages=("en", "de", "ta")):
    """Save a tiny Whisper whose letters depend on the sound. Unless it `ends`, it goes on to its limit."""
    from tests.support.corpus import voice  # which needs all of audiotok, as the GPU benchmark does not

    torch.manual_seed(0)
    marks = ["endoftext", "startoftranscript", *languages, "translate", "transcribe", "notimestamps"]
    vocab = {it: at for at, it in enumerate([*sorted(ByteLevel.alphabet()), *(f"<|{it}|>" for it in marks)])}
    transformers.WhisperTokenizer(vocab, [], extra_special_tokens=list(vocab)[257:]).save_pretrained(folder)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        vocab_size=len(vocab),
        d_model=32,
        tie_word_embeddings=False,
        max_target_positions=64,
        decoder_start_token_id=257,
        suppress_tokens=[at for it, at in vocab.items() if at < 256 and it not in "abcdefghijklmnopqrstuvwxyzĠ"],
        begin_suppress_tokens=[256],
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256),
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    stir(model)
    encoder, decoder = model.model.encoder, model.model.decoder
    encoder.embed_positions.weight *= 0.1
    # What all sounds share would drown what sets them apart, so take it away.
    features = transformers.WhisperFeatureExtractor()(voice("", 2), sampling_rate=16_000, return_tensors="pt")
    encoder.layer_norm.bias -= encoder(features.input_features)[0][0].mean(dim=0)
    decoder.embed_positions.weight *= 12
    for layer in decoder.layers:
        layer.encoder_attn.q_proj.weight *= 4  # so that it attends to the sound, and not to the mean of all
        layer.encoder_attn.out_proj.weight *= 20
    towards_the_end = (torch.arange(64) - 10).clamp(min=-1)[:, None] * model.proj_out.weight[256]
    decoder.embed_positions.weight += 30 * towards_the_end
    model.generation_config.suppress_tokens += [] if ends else [256]
    model.generation_config.is_multilingual = len(languages) > 1
    model.save_pretrained(folder)
    return folder
