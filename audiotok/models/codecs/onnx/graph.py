"""A speech tokenizer's graph on onnxruntime: features and their length in, tokens out."""

from pathlib import Path

import numpy as np

from audiotok.audio.chunking import Samples
from audiotok.errors import AudiotokError
from audiotok.models.codecs.base import Tokens
from audiotok.models.packaged import onnx_session

DEFAULT_MEL_BANDS = 128


class TokenizerGraph:
    def __init__(self, path: Path, device: str) -> None:
        self._session = onnx_session(path, device)
        self.is_on_gpu = "CUDAExecutionProvider" in self._session.get_providers()
        inputs = self._session.get_inputs()
        lengths = [it for it in inputs if "length" in it.name.lower()]
        features = [it for it in inputs if "feat" in it.name.lower() and "length" not in it.name.lower()]
        if (len(inputs), len(lengths), len(features)) != (2, 1, 1) or len(features[0].shape) != 3:
            raise AudiotokError(
                f"{path} is not a speech tokenizer that audiotok knows: its inputs should be features "
                "[1, bands, frames] and their length, with `feat` and `length` in their names "
                f"(found: {', '.join(it.name for it in inputs)})."
            )
        self._features, self._length = features[0].name, lengths[0].name
        self._length_type = np.int64 if "int64" in lengths[0].type else np.int32
        self.bands: int | None = bands if isinstance(bands := features[0].shape[1], int) else None

    def __call__(self, features: Samples) -> Tokens:
        given = {
            self._features: np.ascontiguousarray(features.T[None]),
            self._length: np.array([len(features)], self._length_type),
        }
        return np.asarray(self._session.run(None, given)[0], np.int32).reshape(-1, 1)
