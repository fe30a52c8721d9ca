"""What the models' own libraries give. Tests and benchmarks hold audiotok to these."""

import numpy as np
import torch


@torch.inference_mode()
def mimi_tokens(model, clips, codebooks=None):
    """transformers, one clip at a time: a padded batch would change each shorter clip's last frame."""
    encoded = (
        model.encode(torch.from_numpy(clip)[None, None].to(model.device), num_quantizers=codebooks) for clip in clips
    )
    return [output.audio_codes[0].T.cpu().numpy() for output in encoded]


def diffusers_mel(**settings):
    """Give a function from a path to its image."""
    from diffusers.pipelines.deprecated.audio_diffusion.mel import Mel

    mel = Mel(**{"x_res": 384, "y_res": 256, "hop_length": 1024} | settings)

    def image(path):
        mel.load_audio(str(path))
        return np.asarray(mel.audio_slice_to_image(0))

    return image


def agreement(ours, theirs):
    assert [array.shape for array in ours] == [array.shape for array in theirs]
    return float((np.concatenate(ours) == np.concatenate(theirs)).mean())
