"""Spoil good speech in ways that the speech stages must find."""

import numpy as np


def with_noise(clip, decibels=5, seed=0):
    """Add white noise that is this many decibels under the speech."""
    noisy = clip + np.random.default_rng(seed).normal(0, clip.std() / 10 ** (decibels / 20), len(clip))
    return (noisy / max(np.abs(noisy).max(), 1)).astype(np.float32)


def with_swaps(texts):
    """Give every tenth clip the text of the next tenth. Return the texts, and the set of changed indexes."""
    swapped = range(0, len(texts), 10)
    return [texts[(at + 10) % (10 * len(swapped))] if at in swapped else it for at, it in enumerate(texts)], set(
        swapped
    )
