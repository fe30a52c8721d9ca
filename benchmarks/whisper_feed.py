"""Measure, without a GPU, how fast the host's thread could feed Whisper on one, and count the launches that it makes.

The time is that of the transcribe stage with a model that does nothing: it reads the prepared windows from the cache,
packs them, follows the tokens and times the words. The model only hands back each clip's true text. The launches are
those of the real network, with the sizes of whisper-large-v3-turbo, on tensors that have a shape and no data.

Usage: python -m benchmarks.whisper_feed FOLDER, with the same folder as for benchmarks.speech
"""

import math
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import soundfile
import torch
import transformers
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from audiotok.audio.decoded_cache import DecodedAudioCache
from audiotok.audio.references import AudioRef
from audiotok.io import files
from audiotok.io.scratch import SHARED_MEMORY
from audiotok.models.networks.weights import Weights
from audiotok.models.networks.whisper import PADDING_STRIDE, KVCache
from audiotok.models.networks.whisper_fused import MAX_SLOTS, FusedWhisper
from audiotok.models.networks.whisper_pack import LogMel, pack_windows
from audiotok.models.speech.audio_windows import window_log_mel
from audiotok.models.speech.greedy_search import GreedySearch
from audiotok.models.speech.whisper_vocabulary import WhisperVocabulary
from audiotok.stages.transcribe import TranscribeStage
from benchmarks.speech import RATE_HZ, find_whisper
from tests.support.references import librispeech

COPIES = 8  # of each clip, so that the batch is full for most of the run
MAX_TOKENS = 448
POSITIONS = 1500


class ReplayedSearch:
    """A stand-in for `GreedySearch` that answers at once with a known text for each window, found by its length."""

    slot_count = MAX_SLOTS
    max_tokens = MAX_TOKENS

    def __init__(self, vocabulary: WhisperVocabulary, text_by_frames: dict[int, str]) -> None:
        self._prompt_length = vocabulary.prompt_length
        self._row_by_frames = {}
        for frames, text in text_by_frames.items():
            row = vocabulary.prompt("en") + vocabulary._tokenizer.encode(f" {text}", add_special_tokens=False)
            self._row_by_frames[frames] = np.array(row + [vocabulary.end_token] * (MAX_TOKENS + 1 - len(row)))
        self._tokens = np.zeros((MAX_SLOTS, MAX_TOKENS + 1), np.int64)
        self._probs = np.full(self._tokens.shape, 0.9, np.float32)
        self.calls: list[tuple[str, Any]] = []  # what the real model would have been asked to do

    def start(self, windows: Sequence[LogMel], _languages: object, slots: Sequence[int]) -> list[KVCache]:
        self.calls.append(("start", [window.audio_frames for window in windows]))
        pack_windows(windows, POSITIONS, PADDING_STRIDE, torch.device("cpu"))
        for window, slot in zip(windows, slots, strict=True):
            self._tokens[slot] = self._row_by_frames[window.audio_frames]
        return [KVCache([], torch.empty(0), [], slot=slot) for slot in slots]

    def advance(self, caches: Sequence[KVCache]) -> None:
        self.calls.append(("advance", None))
        for cache in caches:
            cache.length += 1

    def start_reading(self) -> Callable[[], Any]:
        self.calls.append(("start_reading", None))
        tables = self._tokens.copy(), self._probs
        return lambda: tables

    def start_reading_attention(self, _cache: KVCache, audio_frames: int, end_index: int) -> Callable[[], Any]:
        self.calls.append(("start_reading_attention", None))
        shape = 1, end_index - self._prompt_length + 1, math.ceil(audio_frames / 2)
        attention = np.zeros(shape, np.float32)
        attention[0, np.arange(shape[1]), np.linspace(0, shape[2] - 1, shape[1]).astype(int)] = 1
        return lambda: attention


class LaunchCounter(TorchDispatchMode):
    """A count of the Triton kernels, and of the torch operations that compute or copy on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operation is torch.ops.aten._to_copy.default and (options or {}).get("device") == torch.device("cpu"):
            self.count += 1
            return torch.empty(arguments[0].shape, dtype=arguments[0].dtype)
        result = operation(*arguments, **options or {})
        first = result[0] if isinstance(result, tuple | list) else result
        only_allocates = "empty" in operation.name()
        self.count += first.is_meta and not operation.is_view and not only_allocates
        return result

    def launch_kernel(self, *_arguments: Any, **_options: Any) -> None:
        self.count += 1


@torch.no_grad()
def count_launches(vocabulary: WhisperVocabulary, calls: list[tuple[str, Any]]) -> dict[str, float]:
    """Return the launches that the real search makes for each kind of call, summed over `calls`."""
    sizes = {"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51_866, "encoder_layers": 32, "decoder_layers": 4}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_attention_heads": 20, f"{side}_ffn_dim": 5120}
    with torch.device("meta"):
        reference = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    readers = {name: tensor.detach for name, tensor in reference.state_dict().items()}
    model = FusedWhisper(Weights("Whisper", readers, "meta", fused=True), reference.config)
    search = GreedySearch(model, vocabulary, [(3, head) for head in range(6)], exact=False)
    window = LogMel(window_log_mel(np.zeros(RATE_HZ, np.float32), 128), 100)

    def launches_of(call: Callable[[], object]) -> int:
        with LaunchCounter() as counter, patch.object(triton.JITFunction, "run", counter.launch_kernel):
            call()
        return counter.count

    def start(count: int) -> list[KVCache]:
        return search.start([window] * count, ["en"] * count, range(count))

    # This fills the slots. Its count is not used: the counter only keeps the kernels from running.
    with LaunchCounter() as counter, patch.object(triton.JITFunction, "run", counter.launch_kernel):
        caches = start(MAX_SLOTS)
        for _ in range(8):
            search.advance(caches)
    launches_by_call = {
        "advance": launches_of(lambda: search.advance(caches)),
        "start_reading": launches_of(search.start_reading),
        "start_reading_attention": launches_of(lambda: search.start_reading_attention(caches[0], 100, 8)),
    }
    assert launches_of(lambda: search.advance(caches[:2])) <= launches_by_call["advance"] + 1
    totals = {name: count * sum(call == name for call, _ in calls) for name, count in launches_by_call.items()}
    start_counts = Counter(len(frames) for call, frames in calls if call == "start")
    totals["start"] = sum(launches_of(lambda size=size: start(size)) * count for size, count in start_counts.items())
    print(f"A step of {MAX_SLOTS} windows has {launches_by_call['advance']} launches.")
    return totals


def main(speech: Path, scratch: Path) -> None:
    torch.set_num_threads(1)
    clips, texts = librispeech(speech, 1)
    stage = TranscribeStage(find_whisper("openai/whisper-base"), "", "en")
    stage.mel_bands = 128  # as the large models have
    stage.load("cpu")
    decoder = stage._transcriber._decoder
    text_by_frames = {
        min(len(clip), 30 * RATE_HZ) // 160: text.lower() for clip, text in zip(clips, texts, strict=True)
    }
    decoder.search = search = ReplayedSearch(decoder.vocabulary, text_by_frames)
    decoder.runs_ahead = True
    stage._transcriber._exact = True  # The made-up attention is no reason to split a window.

    cache = DecodedAudioCache(str(scratch), (stage.want,), 1 << 40)
    (scratch / stage.want.subfolder).mkdir()
    batch = []
    seconds = 0.0
    for index, clip in enumerate(clip for clip in clips * COPIES if len(clip) <= 30 * RATE_HZ):
        soundfile.write(path := str(scratch / f"{index}.wav"), clip, RATE_HZ)
        batch.append((AudioRef(path, files.stat(path), content=str(index), cache=cache), None))
        seconds += len(clip) / RATE_HZ

    started = time.perf_counter()
    stage.cache_preprocessed(batch, cache)
    prepared = time.perf_counter()
    results = list(stage.process(batch))
    finished = time.perf_counter()
    assert all(result["transcript"] for result in results)
    print(
        f"{len(batch)} clips, {seconds:.0f} s: a CPU worker prepares {seconds / (prepared - started):,.0f}x real time, "
        f"and the GPU's thread takes in {seconds / (finished - prepared):,.0f}x."
    )
    launches = count_launches(decoder.vocabulary, search.calls)
    for_each_clip = {name: round(count / len(batch), 1) for name, count in launches.items()}
    print(f"Launches for each clip: {sum(launches.values()) / len(batch):.0f}, by call {for_each_clip}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=SHARED_MEMORY) as folder:
        main(Path(sys.argv[1]), Path(folder))
