"""Run a speaker-embedding model in the ONNX form that sherpa-onnx defines.

Such a graph takes a log-mel filter bank, and its metadata says how that is computed. There are two families. 3D-Speaker
and WeSpeaker take Kaldi's filter bank as [batch, frames, bands]. NeMo takes [batch, bands, frames] and the lengths.
"""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveInt, ValidationError

from audiotok.audio.chunking import Samples
from audiotok.errors import AudiotokError, import_optional
from audiotok.models.packaged import onnx_session

Features = NDArray[np.float32]  # [frames, bands]
Embedding = NDArray[np.float32]  # [width], of unit length

_INT16_SCALE = 32768
_HIGH_FREQ_HZ = -400  # Kaldi counts a negative frequency down from half of the sample rate.
_EPSILON = 1e-5  # of NeMo's normalisation


class EmbedderMetadata(BaseModel):
    """The keys of a graph's metadata that say how to run it, under sherpa-onnx's names."""

    framework: Literal["3d-speaker", "wespeaker", "nemo"]
    sample_rate: PositiveInt
    output_dim: PositiveInt
    normalize_samples: bool = True  # The samples are in ±1, and not in the range of int16.
    feature_normalize_type: Literal["", "global-mean", "per_feature"] = ""
    # Only NeMo's graphs set these.
    feat_dim: PositiveInt = 80
    window_size_ms: PositiveInt = 25
    window_stride_ms: PositiveInt = 10
    window_type: Literal["povey", "hann", "hanning", "hamming", "rectangular", "sine", "blackman"] = "povey"


class SpeakerEmbedder:
    """A loaded speaker-embedding model."""

    def __init__(self, path: Path, device: str = "cpu") -> None:
        """Load the graph. Raise AudiotokError if its metadata is not sherpa-onnx's."""
        self._kaldi = import_optional("kaldi_native_fbank", "The speaker stage")
        self._path = path
        self.session = onnx_session(path, device)
        try:
            self.metadata = EmbedderMetadata.model_validate(self.session.get_modelmeta().custom_metadata_map)
        except ValidationError as error:
            keys = ", ".join(str(detail["loc"][0]) for detail in error.errors())
            raise AudiotokError(
                f"{path} is not a speaker-embedding model in sherpa-onnx's form: its metadata has no usable {keys}."
            ) from None
        self._is_nemo = self.metadata.framework == "nemo"
        self._input_names = [graph_input.name for graph_input in self.session.get_inputs()]
        self._output_name = self.session.get_outputs()[-1 if self._is_nemo else 0].name  # NeMo's logits come first.
        self._options = self._filter_bank_options()

    def _filter_bank_options(self) -> Any:
        options = self._kaldi.FbankOptions()
        options.frame_opts.samp_freq = self.metadata.sample_rate
        options.frame_opts.dither = 0
        options.frame_opts.snip_edges = self._is_nemo
        options.mel_opts.num_bins = self.metadata.feat_dim
        options.mel_opts.high_freq = _HIGH_FREQ_HZ
        if self._is_nemo:
            options.frame_opts.frame_length_ms = self.metadata.window_size_ms
            options.frame_opts.frame_shift_ms = self.metadata.window_stride_ms
            options.frame_opts.window_type = self.metadata.window_type
            options.frame_opts.remove_dc_offset = False
            options.mel_opts.low_freq = 0
            options.mel_opts.is_librosa = True
        return options

    def features(self, samples: Samples) -> Features:
        """Return the log-mel filter bank of mono samples at the model's rate."""
        scale = 1 if self.metadata.normalize_samples else _INT16_SCALE
        filter_bank = self._kaldi.OnlineFbank(self._options)
        filter_bank.accept_waveform(self.metadata.sample_rate, (samples * scale).tolist())
        filter_bank.input_finished()
        frames = [filter_bank.get_frame(index) for index in range(filter_bank.num_frames_ready)]
        return np.array(frames, np.float32).reshape(-1, self.metadata.feat_dim)

    def embed(self, features: Features) -> Embedding:
        """Return the embedding of a filter bank. Some graphs take no more than one at a time."""
        if self.metadata.feature_normalize_type:
            features = features - features.mean(axis=0)
        if self.metadata.feature_normalize_type == "per_feature":
            features = features / (np.sqrt(features.var(axis=0).clip(min=_EPSILON)) + _EPSILON)
        inputs: list[NDArray[Any]] = [features[None]]
        if self._is_nemo:
            inputs = [features.T[None].copy(), np.array([len(features)], np.int64)]
        [embeddings] = self.session.run([self._output_name], dict(zip(self._input_names, inputs, strict=True)))
        return unit_length(embeddings[0])

    def check_output(self) -> None:
        """Embed some noise, and raise AudiotokError unless the graph gives what its metadata says."""
        noise = np.random.default_rng(0).normal(0, 0.1, self.metadata.sample_rate).astype(np.float32)
        try:
            shape = self.embed(self.features(noise)).shape
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise AudiotokError(f"{self._path} does not take a filter bank as its metadata says: {error}") from error
        if shape != (self.metadata.output_dim,):
            raise AudiotokError(
                f"{self._path} gives the shape {shape}, and its metadata says {self.metadata.output_dim}."
            )


def unit_length(vectors: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
    """Scale vectors along their last axis to a length of 1. A vector of zeros stays as it is."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / lengths.clip(min=1e-12), np.float32)
