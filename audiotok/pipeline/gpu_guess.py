"""Guess whether a run's models will run on a GPU, without starting any worker.

Only a worker can tell for certain. But asking one means importing torch or starting a cluster, which a run with nothing
new to compute should not pay for.
"""

import os

from audiotok.pipeline.recipe import Recipe

# The device files of the GPU drivers that torch can use: NVIDIA's, Windows' (under WSL) and AMD's.
GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


def expects_gpu(recipe: Recipe, last_device: str | None) -> bool:
    """Return True if the recipe's workers probably have a GPU.

    `last_device` is "cpu" or "cuda", wherever the stage in question last ran for this store, or None if that is not
    known. It decides only for a cluster on other machines.
    """
    if recipe.device != "auto":
        return recipe.device == "cuda"
    if recipe.cluster and recipe.cluster != "local":
        return last_device != "cpu"
    return _machine_has_gpu()


def _machine_has_gpu() -> bool:
    """Return True if a GPU driver's device file exists, and CUDA_VISIBLE_DEVICES does not hide every GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # the usual ways to hide every GPU
        return False
    return any(os.path.exists(path) for path in GPU_DEVICE_FILES)
