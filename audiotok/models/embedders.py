"""Compute text and audio embeddings with CLAP, or only text embeddings with a plain encoder such as RoBERTa or T5.

torch and transformers are imported inside functions, so that planning a run does not load them.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from audiotok.audio.chunking import Samples, rechunk
from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import Checkpoint, ModelConfig, find_checkpoint
from audiotok.models.codecs.base import validate_mono_clip
from audiotok.models.transformers_loading import load_pretrained, quiet_loading
from audiotok.recipe.hub_names import resolve_path_or_name

if TYPE_CHECKING:
    from audiotok.models.networks.roberta import Roberta

Float16Array = NDArray[np.float16]

MAX_TOKENS = 32  # the default length to which captions are truncated or padded
TEXT_ENCODERS = ("albert", "bert", "distilbert", "electra", "mt5", "roberta", "t5", "umt5", "xlm-roberta")

# These are the batch sizes for a text encoder that transformers runs. Every batch is padded to the full size, because
# the order of floating-point sums depends on the shape, and an embedding must not depend on the rest of its batch.
CPU_BATCH = 8
GPU_BATCH = 128
# These are the batch sizes for our own RoBERTa, which gives the same result in a batch of any size.
CPU_ROBERTA_BATCH = 512
GPU_ROBERTA_BATCH = 1024

_FEATURE_EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")
_CLAP_TEXT_HEAD_LAYERS = ("text_model.pooler.dense", "text_projection.linear1", "text_projection.linear2")


def _check_model_type(model: str, config: ModelConfig) -> None:
    """Raise AudiotokError unless the model's config is that of CLAP or of a supported text encoder."""
    model_type = config.get("model_type")
    if model_type not in ("clap", *TEXT_ENCODERS):
        raise AudiotokError(
            f"{model} is a {model_type} model, not CLAP or a text encoder that audiotok knows "
            f"({', '.join(TEXT_ENCODERS)})."
        )


def find_embedder_files(model: str, revision: str | None) -> Checkpoint:
    """Download and hash a model's files. Raise AudiotokError unless it is CLAP or a supported text encoder."""
    return find_checkpoint(model, revision, _check_model_type)


def load_text_tokenizer(checkpoint: Checkpoint) -> Any:
    """Load the tokenizer of CLAP or of a text encoder."""
    import transformers

    with quiet_loading(checkpoint.model):
        return transformers.AutoTokenizer.from_pretrained(checkpoint.folder(), trust_remote_code=False)


class Embedder:
    """A loaded CLAP model or plain text encoder. It computes in float32 and returns float16 arrays.

    `warnings` holds messages for the user, such as that the fast GPU kernels could not be used.
    """

    def __init__(self, checkpoint: Checkpoint, device: str, max_tokens: int = MAX_TOKENS) -> None:
        """Load the model and its tokenizer onto `device`, and switch to our faster RoBERTa where possible."""
        from audiotok.models.networks.roberta import build_linear

        self._name = checkpoint.model
        self._is_clap = checkpoint.config["model_type"] == "clap"
        self._device = device
        self._max_tokens = max_tokens
        self.warnings: list[str] = []

        folder = checkpoint.folder()
        class_name = "ClapModel" if self._is_clap else "AutoModelForTextEncoding"
        self._model = load_pretrained(checkpoint, class_name, device)
        self._tokenizer = load_text_tokenizer(checkpoint)
        with quiet_loading(self._name):
            self._load_feature_extractor(folder, checkpoint.file_names)
        self._check_tokenizer()

        self._text_model = self._model.text_model if self._is_clap else self._model
        self._roberta: Roberta | None = None
        self._use_own_roberta_if_possible()
        if self._is_clap:
            weights = self._model.state_dict()
            self._clap_text_head = [build_linear(weights, name, tiled=True) for name in _CLAP_TEXT_HEAD_LAYERS]

    def _load_feature_extractor(self, folder: Path, file_names: list[str]) -> None:
        """Load CLAP's audio feature extractor, if the model has a config for one."""
        import transformers

        self._feature_extractor = None
        if self._is_clap and any(name in file_names for name in _FEATURE_EXTRACTOR_FILES):
            self._feature_extractor = transformers.ClapFeatureExtractor.from_pretrained(folder)

    def _check_tokenizer(self) -> None:
        """Raise AudiotokError if the tokenizer has no vocabulary, or does not allow `max_tokens` tokens."""
        tokenizer = self._tokenizer
        # When the files are missing, transformers builds a tokenizer that holds little more than the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise AudiotokError(f"{self._name} has no tokenizer files.")
        if self._max_tokens > tokenizer.model_max_length:
            raise AudiotokError(f"max_tokens is {self._max_tokens}; {self._name} takes {tokenizer.model_max_length}.")

    def _use_own_roberta_if_possible(self) -> None:
        """Replace the text model with our faster implementation of RoBERTa, if that supports its architecture."""
        from audiotok.models.networks.kernel_selection import build_fastest
        from audiotok.models.networks.roberta import Roberta

        config = self._text_model.config
        if not Roberta.can_run(config):
            return
        build = partial(Roberta, self._text_model.state_dict(), config)
        self._roberta, self.warnings = build_fastest(self._name, self._device, build, Roberta.check_against)
        del self._text_model.encoder  # frees the layers that are no longer used

    def encode_text(self, captions: Sequence[str]) -> tuple[Float16Array, Float16Array]:
        """Return the last hidden states [captions, max_tokens, width] and the pooled vectors [captions, width].

        CLAP's pooled vector is its text projection, and is not normalised. A plain encoder's pooled vector is the mean
        of the hidden states at the positions that are not padding.
        """
        from audiotok.models.networks.precision import exact_float32

        if isinstance(captions, str) or not len(captions):
            raise AudiotokError("encode_text takes a list of one or more captions.")

        batch_size = self._text_batch_size()
        hidden_batches = []
        pooled_batches = []
        with exact_float32():
            for start in range(0, len(captions), batch_size):
                batch = list(captions[start : start + batch_size])
                hidden, pooled = self._encode_text_batch(batch, batch_size)
                hidden_batches.append(hidden)
                pooled_batches.append(pooled)
        return np.concatenate(hidden_batches), np.concatenate(pooled_batches)

    def count_tokens(self, caption: str) -> int:
        """Return how many of a caption's `max_tokens` positions are not padding."""
        tokens = self._tokenizer(caption, max_length=self._max_tokens, truncation=True)
        return len(tokens.input_ids)

    def _text_batch_size(self) -> int:
        """Return how many captions to encode at once, which depends on the device and on the text model in use."""
        on_cpu = self._device == "cpu"
        if self._roberta:
            return CPU_ROBERTA_BATCH if on_cpu else GPU_ROBERTA_BATCH
        return CPU_BATCH if on_cpu else GPU_BATCH

    def _encode_text_batch(self, captions: list[str], batch_size: int) -> tuple[Float16Array, Float16Array]:
        """Return the hidden states and the pooled vectors of up to `batch_size` captions."""
        num_captions = len(captions)
        if not self._roberta:  # transformers must always see the same batch shape
            captions = captions + [""] * (batch_size - num_captions)
        tokens = self._tokenizer(
            captions,
            max_length=self._max_tokens,
            truncation=True,
            padding="max_length",
            padding_side="right",
            return_tensors="pt",
        ).to(self._device)

        if self._roberta:
            hidden = self._roberta(tokens.input_ids, tokens.attention_mask)
        else:
            hidden = self._text_model(tokens.input_ids, tokens.attention_mask).last_hidden_state
        pooled = self._clap_text_projection(hidden) if self._is_clap else _masked_mean(hidden, tokens.attention_mask)
        return hidden[:num_captions].half().cpu().numpy(), pooled[:num_captions].half().cpu().numpy()

    def _clap_text_projection(self, hidden: Any) -> Any:
        """Apply CLAP's pooler and projection to the first token of `hidden`, which is [captions, tokens, width]."""
        pooler, linear1, linear2 = self._clap_text_head
        activation = self._model.text_projection.activation
        pooled = pooler(hidden[:, 0]).tanh()
        return linear2(activation(linear1(pooled)))

    def _require_feature_extractor(self) -> Any:
        """Return CLAP's audio feature extractor, or raise AudiotokError if the model has none."""
        if self._feature_extractor is None:
            raise AudiotokError(f"{self._name} cannot embed audio: that takes CLAP with its preprocessor_config.json.")
        return self._feature_extractor

    @property
    def sample_rate_hz(self) -> int:
        """Return the sample rate that the audio encoder expects."""
        return int(self._require_feature_extractor().sampling_rate)

    def encode_audio(self, clips: Iterable[ArrayLike]) -> Float16Array:
        """Return a unit vector for each clip, with shape [clips, width]. Each clip must be mono at `sample_rate_hz`."""
        embeddings = []
        for clip in clips:
            samples = validate_mono_clip(clip)
            embeddings.append(self.encode_audio_stream([samples]))
        return np.stack(embeddings)

    def encode_audio_stream(self, blocks: Iterable[Samples]) -> Float16Array:
        """Return a unit vector for one clip, which is given as consecutive blocks of mono samples.

        CLAP would crop a long clip at random. To be repeatable, we embed consecutive windows and average their
        embeddings, weighted by each window's length.
        """
        from audiotok.models.networks.precision import exact_float32

        extractor = self._require_feature_extractor()
        weighted_sum = np.zeros((), np.float32)  # a scalar zero, which becomes [width] at the first addition
        for window in rechunk(blocks, extractor.nb_max_samples):
            features = extractor(window, sampling_rate=self.sample_rate_hz, return_tensors="pt").to(self._device)
            with exact_float32():
                output = self._model.audio_model(features.input_features.float(), is_longer=features.is_longer)
                vector = self._model.audio_projection(output.pooler_output)[0].cpu().numpy()
            unit_vector = vector / np.linalg.norm(vector)
            weighted_sum = weighted_sum + unit_vector * len(window)
        return np.asarray(weighted_sum / np.linalg.norm(weighted_sum), np.float16)


def _masked_mean(hidden: Any, mask: Any) -> Any:
    """Average `hidden` [captions, tokens, width] over the positions at which `mask` [captions, tokens] is 1."""
    masked = hidden * mask[:, :, None]
    # Add one position at a time. On a GPU, the order in which `Tensor.sum` adds depends on the batch size.
    total = sum(masked.unbind(1))
    token_counts = mask.sum(dim=1, keepdim=True).clamp(min=1)
    return total / token_counts


def load_embedder(
    model: str | os.PathLike[str] = "laion/clap-htsat-unfused",
    device: str = "cpu",
    revision: str | None = None,
    max_tokens: int = MAX_TOKENS,
) -> Embedder:
    """Load CLAP or a plain text encoder, by its name on the Hugging Face hub or from a folder.

    `revision` is a branch, tag or commit on the hub. Captions are truncated or padded to `max_tokens` tokens.
    """
    checkpoint = find_embedder_files(resolve_path_or_name(model), revision)
    embedder = Embedder(checkpoint, device, max_tokens)
    for warning in embedder.warnings:
        logging.getLogger("audiotok").warning(warning)
    return embedder
