"""A speech tokenizer's graph on onnxruntime: features and their length in, tokens out."""

from pathlib import Path

import numpy as np

from audiotok.audio.pieces import Samples
from audiotok.codecs.base import Tokens
from audiotok.errors import AudiotokError, optional

USUAL_BANDS = 128


class Graph:
    def __init__(self, path: Path, device: str) -> None:
        runtime = optional("onnxruntime", "An ONNX model")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # so that no sum depends on the core count
        options.log_severity_level = 4
        providers: list[object] = ["CPUExecutionProvider"]
        if device.startswith("cuda") and "CUDAExecutionProvider" in runtime.get_available_providers():
            runtime.preload_dlls()  # or it does not find the CUDA libraries that pip installed
            exact = {"use_tf32": 0, "cudnn_conv_algo_search": "DEFAULT"}
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": int(device.partition(":")[2] or 0), **exact}))
        try:
            self._session = runtime.InferenceSession(path, options, providers=providers)
        except Exception as error:  # onnxruntime's errors share no narrower class
            raise AudiotokError(f"onnxruntime cannot load {path}: {error}") from error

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
