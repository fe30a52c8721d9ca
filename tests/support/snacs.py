"""Save the makers' SNAC with seeded weights. This needs only torch and their package."""

import json

import numpy as np
import torch

from tests.support.seeded import babble

_WIDE = {"encoder_dim": 64, "encoder_rates": [2, 3, 8, 8], "decoder_dim": 1536, "decoder_rates": [8, 8, 3, 2]}
_WIDE |= {"attn_window_size": 32, "vq_strides": [8, 4, 2, 1]}
FULL_SIZE = {
    24: {"sampling_rate": 24_000, "encoder_dim": 48, "encoder_rates": [2, 4, 8, 8], "decoder_dim": 1024}
    | {"decoder_rates": [8, 8, 4, 2], "attn_window_size": None, "vq_strides": [4, 2, 1]},
    32: {"sampling_rate": 32_000, **_WIDE},
    44: {"sampling_rate": 44_100, **_WIDE},
}
NARROW = {"encoder_dim": 4, "decoder_dim": 64}


@torch.no_grad()
def save_snac(folder, khz=24, older_names=False, **settings):
    """Save and return the model. Its projections are centred, or every step would point at the same few codes."""
    import snac

    torch.manual_seed(0)
    model = snac.SNAC(**(config := FULL_SIZE[khz] | settings)).eval()
    for name, weight in model.named_parameters():
        if name.endswith(("alpha", "original0")):
            weight.uniform_(0.5, 1.2)
        elif name.endswith("bias"):
            weight.uniform_(-0.01, 0.01)
    steps = model.encoder(model.preprocess(babble(1, config["sampling_rate"])[None, None]))
    for level in model.quantizer.quantizers:
        level.in_proj.bias -= level.in_proj(steps).mean(dim=(0, 2))
        level.codebook.weight *= level.in_proj(steps).std() / 2
        steps = steps - level(steps)[0]
    tensors = model.state_dict()
    for newer, older in (("original0", "weight_g"), ("original1", "weight_v")) if older_names else ():
        tensors = {name.replace(f"parametrizations.weight.{newer}", older): it for name, it in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors, folder / "pytorch_model.bin")
    return model


def in_frames(levels):
    """Turn each level's [clips, codes] into [clips, frames, slots], with a code before the two under it."""

    def under(level, at):
        below = under(level + 1, 2 * at) + under(level + 1, 2 * at + 1) if level + 1 < len(levels) else []
        return [levels[level][:, at :: 2**level].cpu().numpy(), *below]

    return np.stack(under(0, 0), axis=2)


@torch.inference_mode()
def snac_tokens(model, clips):
    device = next(model.parameters()).device
    return [in_frames(model.encode(torch.from_numpy(clip)[None, None].to(device)))[0] for clip in clips]
