"""Turn audio with captions, transcripts or preference votes into training data for audio models."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from audiotok.moved import Forwarder

if TYPE_CHECKING:
    from audiotok.audio.decode import read_audio
    from audiotok.codecs import load_codec
    from audiotok.dataset.loader import collate
    from audiotok.dataset.reader import open_dataset
    from audiotok.embedders import load_embedder
    from audiotok.errors import AudiotokError, BadInput
    from audiotok.exports.dpo_reader import open_pairs
    from audiotok.exports.lm.speaking import decode_ids
    from audiotok.filters import register_filter
    from audiotok.flows.local import run
    from audiotok.models.inspection import read_tensor
    from audiotok.pipeline.plan import plan
    from audiotok.stages.mel import mel_image
    from audiotok.stages.registry import register_stage

__all__ = [
    "AudiotokError",
    "BadInput",
    "collate",
    "decode_ids",
    "load_codec",
    "load_embedder",
    "mel_image",
    "open_dataset",
    "open_pairs",
    "plan",
    "read_audio",
    "read_tensor",
    "register_filter",
    "register_stage",
    "run",
]

sys.meta_path.append(Forwarder())

# Imported on first use, so that `audiotok --help` and a trainer's loader do not wait for Prefect or torch.
_HOMES = {
    "AudiotokError": "errors",
    "BadInput": "errors",
    "collate": "dataset.loader",
    "decode_ids": "exports.lm.speaking",
    "load_codec": "codecs",
    "load_embedder": "embedders",
    "mel_image": "stages.mel",
    "open_dataset": "dataset.reader",
    "open_pairs": "exports.dpo_reader",
    "plan": "pipeline.plan",
    "read_audio": "audio.decode",
    "read_tensor": "models.inspection",
    "register_filter": "filters",
    "register_stage": "stages.registry",
    "run": "flows.local",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'audiotok' has no attribute '{name}'")
    return getattr(importlib.import_module(f"audiotok.{_HOMES[name]}"), name)
