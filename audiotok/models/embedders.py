"""Text and audio embeddings from CLAP, or text embeddings alone from a plain encoder such as RoBERTa or T5."""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from audiotok.audio.chunking import Samples, rechunk
from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import Checkpoint, ModelConfig, find_checkpoint
from audiotok.models.codecs.base import validate_mono_clip
from audiotok.models.transformers_loading import load_pretrained, quiet_loading
from audiotok.recipe.hub_names import resolve_path_or_name

Float16Array = NDArray[np.float16]

MAX_TOKENS = 32
TEXT_ENCODERS = ("albert", "bert", "distilbert", "electra", "mt5", "roberta", "t5", "umt5", "xlm-roberta")
# A batch for transformers is filled up to one shape, so that a caption's sums never depend on the captions beside it.
CPU_BATCH, GPU_BATCH = 8, 128
CPU_ROBERTA_BATCH, GPU_ROBERTA_BATCH = 512, 1024


def _check(model: str, config: ModelConfig) -> None:
    if (model_type := config.get("model_type")) not in ("clap", *TEXT_ENCODERS):
        raise AudiotokError(
            f"{model} is a {model_type} model, not CLAP or a text encoder that audiotok knows "
            f"({', '.join(TEXT_ENCODERS)})."
        )


def find_embedder_files(model: str, revision: str | None) -> Checkpoint:
    return find_checkpoint(model, revision, _check)


class Embedder:
    def __init__(self, checkpoint: Checkpoint, device: str, max_tokens: int = MAX_TOKENS) -> None:
        import transformers

        from audiotok.models.networks.kernel_selection import build_fastest
        from audiotok.models.networks.roberta import Roberta, build_linear

        self._name = checkpoint.model
        self._is_clap = checkpoint.config["model_type"] == "clap"
        self._device = device
        self._max_tokens = max_tokens
        folder = checkpoint.folder()
        self._model = load_pretrained(checkpoint, "ClapModel" if self._is_clap else "AutoModelForTextEncoding", device)
        with quiet_loading(self._name):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._front_end = None
            if self._is_clap and {"preprocessor_config.json", "processor_config.json"} & set(checkpoint.file_names):
                self._front_end = transformers.ClapFeatureExtractor.from_pretrained(folder)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids) + 1:
            raise AudiotokError(f"{self._name} has no tokenizer files.")
        if max_tokens > self._tokenizer.model_max_length:
            raise AudiotokError(f"max_tokens is {max_tokens}; {self._name} takes {self._tokenizer.model_max_length}.")
        self._tower = self._model.text_model if self._is_clap else self._model
        self._roberta: Roberta | None = None
        self.warnings: list[str] = []
        if Roberta.can_run(self._tower.config):
            build = partial(Roberta, self._tower.state_dict(), self._tower.config)
            self._roberta, self.warnings = build_fastest(self._name, device, build, Roberta.check_against)
            del self._tower.encoder
        if self._is_clap:
            layers = "text_model.pooler.dense", "text_projection.linear1", "text_projection.linear2"
            self._head = [build_linear(self._model.state_dict(), name, tiled=True) for name in layers]

    def encode_text(self, captions: Sequence[str]) -> tuple[Float16Array, Float16Array]:
        """Give the last hidden states [captions, max_tokens, width] and the pooled vectors [captions, width].

        CLAP's pooled vector is its text projection, not normalised. A plain encoder's is the masked mean.
        """
        from audiotok.models.networks.precision import exact_float32

        if isinstance(captions, str) or not len(captions):
            raise AudiotokError("encode_text takes a list of one or more captions.")
        sizes = (CPU_ROBERTA_BATCH, GPU_ROBERTA_BATCH) if self._roberta else (CPU_BATCH, GPU_BATCH)
        size = sizes[self._device != "cpu"]
        with exact_float32():
            batches = [self._text_batch(list(captions[at : at + size]), size) for at in range(0, len(captions), size)]
        sequences, pooled = zip(*batches, strict=True)
        return np.concatenate(sequences), np.concatenate(pooled)

    def count_tokens(self, caption: str) -> int:
        """How many of a caption's positions are not padding."""
        return len(self._tokenizer(caption, max_length=self._max_tokens, truncation=True).input_ids)

    def _text_batch(self, captions: list[str], size: int) -> tuple[Float16Array, Float16Array]:
        tokens = self._tokenizer(
            captions if self._roberta else captions + [""] * (size - len(captions)),
            max_length=self._max_tokens,
            truncation=True,
            padding="max_length",
            padding_side="right",
            return_tensors="pt",
        ).to(self._device)
        ids, mask = tokens.input_ids, tokens.attention_mask
        hidden = self._roberta(ids, mask) if self._roberta else self._tower(ids, mask).last_hidden_state
        if self._is_clap:
            pooler, first, second = self._head
            pooled = second(self._model.text_projection.activation(first(pooler(hidden[:, 0]).tanh())))
        else:  # summed position by position, since a GPU's own sum picks its order by the batch's size
            pooled = sum((hidden * mask[:, :, None]).unbind(1)) / mask.sum(dim=1, keepdim=True).clamp(min=1)
        return hidden[: len(captions)].half().cpu().numpy(), pooled[: len(captions)].half().cpu().numpy()

    @property
    def _extractor(self) -> Any:
        if self._front_end is None:
            raise AudiotokError(f"{self._name} cannot embed audio: that takes CLAP with its preprocessor_config.json.")
        return self._front_end

    @property
    def sample_rate_hz(self) -> int:
        return int(self._extractor.sampling_rate)

    def encode_audio(self, clips: Iterable[ArrayLike]) -> Float16Array:
        """Give a unit vector for each mono clip at `sample_rate_hz`: [clips, width]."""
        return np.stack([self.encode_audio_stream([validate_mono_clip(clip)]) for clip in clips])

    def encode_audio_stream(self, blocks: Iterable[Samples]) -> Float16Array:
        """CLAP crops a long clip at random. So embed fixed windows, and weigh each by its length."""
        from audiotok.models.networks.precision import exact_float32

        total = np.zeros((), np.float32)
        for window in rechunk(blocks, self._extractor.nb_max_samples):
            features = self._extractor(window, sampling_rate=self.sample_rate_hz, return_tensors="pt").to(self._device)
            with exact_float32():
                output = self._model.audio_model(features.input_features.float(), is_longer=features.is_longer)
                vector = self._model.audio_projection(output.pooler_output)[0].cpu().numpy()
            total = total + vector / np.linalg.norm(vector) * len(window)
        return np.asarray(total / np.linalg.norm(total), np.float16)


def load_embedder(
    model: str | os.PathLike[str] = "laion/clap-htsat-unfused",
    device: str = "cpu",
    revision: str | None = None,
    max_tokens: int = MAX_TOKENS,
) -> Embedder:
    """Load CLAP or a plain text encoder, by hub name or from a folder."""
    embedder = Embedder(find_embedder_files(resolve_path_or_name(model), revision), device, max_tokens)
    for warning in embedder.warnings:
        logging.getLogger("audiotok").warning(warning)
    return embedder
