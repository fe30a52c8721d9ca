"""Ways to spoil good speech, whose traces the speech stages must find."""

import numpy as np


def with_noise(clip, decibels=5, seed=0):
    """White noise, so far under the speech."""
    noisy = clip + np.random.default_rng(seed).normal(0, clip.std() / 10 ** (decibels / 20), len(clip))
    return (noisy / max(np.abs(noisy).max(), 1)).astype(np.float32)


def with_swaps(texts):
    """Every tenth text goes to the next tenth's clip. Also gives which those are."""
    swapped = range(0, len(texts), 10)
    return [texts[(at + 10) % (10 * len(swapped))] if at in swapped else it for at, it in enumerate(texts)], set(
        swapped
    )
