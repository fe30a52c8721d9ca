"""Run a speech tokenizer's ONNX graph with onnxruntime."""

from pathlib import Path

import numpy as np

from audiotok.audio.chunking import Samples
from audiotok.errors import AudiotokError
from audiotok.models.codecs.base import Tokens
from audiotok.models.packaged import onnx_session

DEFAULT_MEL_BANDS = 128  # used when neither the graph nor its config gives the number


class TokenizerGraph:
    """A loaded ONNX graph that takes features [1, bands, frames] and their length, and returns tokens.

    The two inputs are recognised by their names. A graph with any other inputs is refused with an AudiotokError.
    """

    def __init__(self, path: Path, device: str) -> None:
        """Open the graph, and find which of its inputs takes the features and which takes their length."""
        self.session = onnx_session(path, device)

        inputs = self.session.get_inputs()
        length_inputs = []
        feature_inputs = []
        for graph_input in inputs:
            if "length" in graph_input.name.lower():
                length_inputs.append(graph_input)
            elif "feat" in graph_input.name.lower():
                feature_inputs.append(graph_input)
        has_one_of_each = len(inputs) == 2 and len(length_inputs) == 1 and len(feature_inputs) == 1
        if not has_one_of_each or len(feature_inputs[0].shape) != 3:
            input_names = ", ".join(graph_input.name for graph_input in inputs)
            raise AudiotokError(
                f"{path} is not a speech tokenizer that audiotok knows: its inputs should be features "
                "[1, bands, frames] and their length, with `feat` and `length` in their names "
                f"(found: {input_names})."
            )

        self._features_name = feature_inputs[0].name
        self._length_name = length_inputs[0].name
        self._length_dtype = np.int64 if "int64" in length_inputs[0].type else np.int32
        bands = feature_inputs[0].shape[1]
        self.bands: int | None = bands if isinstance(bands, int) else None  # None if the graph leaves this size open

    def __call__(self, features: Samples) -> Tokens:
        """Turn features [frames, bands] into tokens [tokens, 1]."""
        inputs = {
            self._features_name: np.ascontiguousarray(features.T[None]),
            self._length_name: np.array([len(features)], self._length_dtype),
        }
        tokens = self.session.run(None, inputs)[0]
        return np.asarray(tokens, np.int32).reshape(-1, 1)
