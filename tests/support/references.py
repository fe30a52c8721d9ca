"""Compute what the models' own libraries give. Tests and benchmarks compare audiotok with these results."""

import csv
from functools import cache

import numpy as np
import torch

import audiotok


@torch.inference_mode()
def mimi_tokens(model, clips, codebooks=None):
    """Encode with transformers, one clip at a time. A padded batch would change each shorter clip's last frame."""
    encoded = (
        model.encode(torch.from_numpy(clip)[None, None].to(model.device), num_quantizers=codebooks) for clip in clips
    )
    return [output.audio_codes[0].T.cpu().numpy() for output in encoded]


def diffusers_mel(**settings):
    """Return a function from a path to its image."""
    from diffusers.pipelines.deprecated.audio_diffusion.mel import Mel

    mel = Mel(**{"x_res": 384, "y_res": 256, "hop_length": 1024} | settings)

    def image(path):
        mel.load_audio(str(path))
        return np.asarray(mel.audio_slice_to_image(0))

    return image


def agreement(ours, theirs):
    assert [array.shape for array in ours] == [array.shape for array in theirs]
    return float((np.concatenate(ours) == np.concatenate(theirs)).mean())


def silero_segments(samples):
    """Return the speech segments that Silero's own loop finds, a frame at a time."""
    import silero_vad

    found = silero_vad.get_speech_timestamps(torch.from_numpy(samples), _silero())
    return [[it["start"], it["end"]] for it in found]


@cache
def _silero():
    import silero_vad

    return silero_vad.load_silero_vad()


def whisper_generate(folder, device="cpu", **options):
    """Return a function from a clip of up to 30 s to its transcript."""
    import transformers

    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype="float32").eval().to(device)

    def transcript(samples):
        features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features.to(device)
        return processor.decode(model.generate(features, **options)[0], skip_special_tokens=True).strip()

    return transcript


def word_error_rate(folder, captions, transcripts):
    """Return jiwer's word error rate, after Whisper's own normalising."""
    import jiwer
    import transformers

    normalize = transformers.WhisperTokenizer.from_pretrained(folder).normalize
    return jiwer.wer(list(map(normalize, captions)), list(map(normalize, transcripts)))


def librispeech(folder, every):
    """Return LibriSpeech clips at 16 kHz, and what is said in them."""
    with (folder / "metadata.csv").open(encoding="utf-8") as table:
        rows = [row for row in csv.DictReader(table) if row["corpus"] == "librispeech"][::every]
    return [audiotok.read_audio(folder / row["file_name"], 16_000)[0] for row in rows], [row["text"] for row in rows]
