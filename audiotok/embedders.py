"""Text and audio embeddings from CLAP, or text embeddings alone from a plain encoder such as RoBERTa or T5."""

import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from audiotok.audio.decode import Samples, in_pieces
from audiotok.checkpoints import Checkpoint, Config, find_checkpoint, model_location
from audiotok.codecs.base import checked
from audiotok.errors import AudiotokError

Half = NDArray[np.float16]

MAX_TOKENS = 32
TEXT_ENCODERS = ("albert", "bert", "distilbert", "electra", "mt5", "roberta", "t5", "umt5", "xlm-roberta")
# Every batch is filled up to one shape, so that a caption's sums never depend on the captions beside it.
CPU_BATCH, GPU_BATCH = 8, 128


def check_embedder(model: str, config: Config) -> None:
    if (model_type := config.get("model_type")) not in ("clap", *TEXT_ENCODERS):
        raise AudiotokError(
            f"{model} is a {model_type} model, not CLAP or a text encoder that audiotok knows "
            f"({', '.join(TEXT_ENCODERS)})."
        )


@contextmanager
def _loading(model: str) -> Iterator[None]:
    """Name the model in any fault, and hush transformers: we check for ourselves what it would report."""
    from safetensors import SafetensorError
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (ImportError, OSError, RuntimeError, SafetensorError, ValueError, pickle.UnpicklingError) as error:
        raise AudiotokError(f"Cannot load {model}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class Embedder:
    def __init__(self, checkpoint: Checkpoint, device: str, max_tokens: int = MAX_TOKENS) -> None:
        import transformers

        self._name = checkpoint.model
        self._is_clap = checkpoint.config["model_type"] == "clap"
        self._device = device
        self._max_tokens = max_tokens
        folder = checkpoint.folder()
        kind = transformers.ClapModel if self._is_clap else transformers.AutoModelForTextEncoding
        with _loading(self._name):
            model, loaded = kind.from_pretrained(folder, dtype="float32", output_loading_info=True)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._front_end = None
            if self._is_clap and {"preprocessor_config.json", "processor_config.json"} & set(checkpoint.file_names):
                self._front_end = transformers.ClapFeatureExtractor.from_pretrained(folder)
        # A plain encoder is pooled by the mean, so it may lack its pooler.
        if missing := sorted(name for name in loaded["missing_keys"] if not name.startswith("pooler.")):
            raise AudiotokError(f"The weights of {self._name} have no tensor {missing[0]}.")
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids) + 1:
            raise AudiotokError(f"{self._name} has no tokenizer files.")
        if max_tokens > self._tokenizer.model_max_length:
            raise AudiotokError(f"max_tokens is {max_tokens}; {self._name} takes {self._tokenizer.model_max_length}.")
        self._model = model.to(device).eval().requires_grad_(False)

    def encode_text(self, captions: Sequence[str]) -> tuple[Half, Half]:
        """Give the last hidden states [captions, max_tokens, width] and the pooled vectors [captions, width].

        CLAP's pooled vector is its text projection, not normalised. A plain encoder's is the masked mean.
        """
        if isinstance(captions, str) or not len(captions):
            raise AudiotokError("encode_text takes a list of one or more captions.")
        size = CPU_BATCH if self._device == "cpu" else GPU_BATCH
        batches = [self._text_batch(list(captions[at : at + size]), size) for at in range(0, len(captions), size)]
        sequences, pooled = zip(*batches, strict=True)
        return np.concatenate(sequences), np.concatenate(pooled)

    def count_tokens(self, caption: str) -> int:
        """How many of a caption's positions are not padding."""
        return len(self._tokenizer(caption, max_length=self._max_tokens, truncation=True).input_ids)

    def _text_batch(self, captions: list[str], size: int) -> tuple[Half, Half]:
        tokens = self._tokenizer(
            captions + [""] * (size - len(captions)),
            max_length=self._max_tokens,
            truncation=True,
            padding="max_length",
            padding_side="right",
            return_tensors="pt",
        ).to(self._device)
        tower = self._model.text_model if self._is_clap else self._model
        output = tower(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask)
        if self._is_clap:
            pooled = self._model.text_projection(output.pooler_output)
        else:
            mask = tokens.attention_mask[:, :, None]
            pooled = (output.last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)
        real = len(captions)
        return output.last_hidden_state[:real].half().cpu().numpy(), pooled[:real].half().cpu().numpy()

    @property
    def _hearing(self) -> Any:
        if self._front_end is None:
            raise AudiotokError(f"{self._name} cannot embed audio: that takes CLAP with its preprocessor_config.json.")
        return self._front_end

    @property
    def sample_rate_hz(self) -> int:
        return int(self._hearing.sampling_rate)

    def encode_audio(self, clips: Iterable[ArrayLike]) -> Half:
        """Give a unit vector for each mono clip at `sample_rate_hz`: [clips, width]."""
        return np.stack([self.encode_audio_stream([checked(clip)]) for clip in clips])

    def encode_audio_stream(self, blocks: Iterable[Samples]) -> Half:
        """CLAP crops a long clip at random. So embed fixed windows, and weigh each by its length."""
        import torch

        total = np.zeros((), np.float32)
        for window in in_pieces(blocks, self._hearing.nb_max_samples):
            features = self._hearing(window, sampling_rate=self.sample_rate_hz, return_tensors="pt").to(self._device)
            with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
                heard = self._model.audio_model(features.input_features.float(), is_longer=features.is_longer)
            vector = self._model.audio_projection(heard.pooler_output)[0].cpu().numpy()
            total = total + vector / np.linalg.norm(vector) * len(window)
        return np.asarray(total / np.linalg.norm(total), np.float16)


def load_embedder(
    model: str | os.PathLike[str] = "laion/clap-htsat-unfused",
    device: str = "cpu",
    revision: str | None = None,
    max_tokens: int = MAX_TOKENS,
) -> Embedder:
    """Load CLAP or a plain text encoder, by hub name or from a folder."""
    return Embedder(find_checkpoint(model_location(model), revision, check_embedder), device, max_tokens)
