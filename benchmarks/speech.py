"""Measure the speed and accuracy of cutting, transcription and quality scoring. Speeds are for one core.

Usage: python -m benchmarks.speech FOLDER [--sounds FOLDER] [--only cut whisper dnsmos finding invention memory]
FOLDER has a metadata.csv with the columns file_name, text and corpus. Only the `librispeech` rows are used.
`finding` measures how well filters find bad clips. `invention` counts the transcripts of audio that has no speech.
"""

import argparse
import csv
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers

import audiotok
from audiotok.models.checkpoints import Checkpoint, find_checkpoint
from audiotok.models.packaged import onnx_session
from audiotok.models.speech.cutting import join_into_clips, segments_from_vad
from audiotok.models.speech.transcriber import Transcriber
from audiotok.models.speech.vad import Vad
from audiotok.pipeline.direct import run_directly
from audiotok.stages.quality import DnsmosStage
from benchmarks.resource_usage import measure_python
from benchmarks.timing import split_into_batches, time_methods
from tests.support.references import librispeech, silero_segments, whisper_generate, word_error_rate
from tests.support.spoiling import with_noise, with_swaps

RATE_HZ = 16_000
MIN_CLIP_MS = 3000
MAX_CLIP_MS = 20_000

Clips = list[np.ndarray]  # mono samples at RATE_HZ


def describe_speeds(clips: Clips, times: dict[str, float]) -> str:
    """Return a sentence that compares the baseline's speed ("theirs") with audiotok's ("ours")."""
    seconds = sum(map(len, clips)) / RATE_HZ
    return (
        f"{len(clips)} clips, {seconds:.0f} s: theirs {seconds / times['theirs']:.1f}x real time, ours "
        f"{seconds / times['ours']:.1f}x: {times['theirs'] / times['ours']:.2f}x."
    )


def find_whisper(model: str) -> Checkpoint:
    return find_checkpoint(model, more=("generation_config.json", "normalizer.json"))


def measure_cutting(clips: Clips, _texts: list[str], _args: argparse.Namespace) -> None:
    """Compare cutting with Silero's own loop, on recordings of ten clips each."""
    vad = Vad()
    recordings = [np.concatenate(batch) for batch in split_into_batches(clips, 10)]

    def cut(samples: np.ndarray) -> list[list[int]]:
        segments, strengths = vad.find_speech([samples])
        # Joining is timed too, although only the segments can be compared with the baseline's.
        join_into_clips(list(segments_from_vad(segments, strengths, MAX_CLIP_MS)), MIN_CLIP_MS, MAX_CLIP_MS)
        return segments.tolist()

    times, segments = time_methods(
        split_into_batches(recordings, 1),
        theirs=lambda batch: [silero_segments(recording) for recording in batch],
        ours=lambda batch: [cut(recording) for recording in batch],
    )
    count = sum(map(len, segments["theirs"]))
    is_same = segments["ours"] == segments["theirs"]
    print(f"Cutting, {describe_speeds(recordings, times)} The same {count} segments: {is_same}.")


def measure_whisper(clips: Clips, texts: list[str], args: argparse.Namespace) -> None:
    """Compare transcription with transformers' `generate` on one clip at a time."""
    checkpoint = find_whisper(args.model)
    folder = checkpoint.folder()
    transcriber = Transcriber(checkpoint, "en", args.device)
    generate = whisper_generate(folder, args.device, language="en", task="transcribe")
    times, transcripts = time_methods(
        split_into_batches(clips, 32 if args.device == "cpu" else 512),
        theirs=lambda batch: [generate(clip) for clip in batch],
        ours=lambda batch: [result.text for result in transcriber.transcribe([clip] for clip in batch)],
    )
    error_rates = ", ".join(f"{side} {word_error_rate(folder, texts, transcripts[side]):.2%}" for side in transcripts)
    difference = word_error_rate(folder, transcripts["theirs"], transcripts["ours"])
    print(
        f"{args.model}, {describe_speeds(clips, times)} WER: {error_rates}. They differ in {difference:.2%} of words."
    )


def measure_dnsmos(clips: Clips, _texts: list[str], _args: argparse.Namespace) -> None:
    """Compare quality scoring with Microsoft's script, on half of the clips."""
    from speechmos import dnsmos

    clips = clips[::2]
    models = Path(dnsmos.__file__).with_name("dnsmos_models")
    baseline = dnsmos.DNSMOS(models / "sig_bak_ovr.onnx", models / "model_v8.onnx")
    # Give the baseline the same ONNX session settings as audiotok's.
    baseline.onnx_sess = onnx_session(baseline.primary_model_path)
    baseline.p808_onnx_sess = onnx_session(models / "model_v8.onnx")
    stage = DnsmosStage()
    stage.load("cpu")
    times, scores = time_methods(
        split_into_batches(clips, 5),
        theirs=lambda batch: [baseline(clip, RATE_HZ, False)["ovrl_mos"] for clip in batch],
        ours=lambda batch: [stage.process_clip(iter([clip]))["dnsmos"] for clip in batch],
    )
    max_error = np.abs(np.subtract(scores["theirs"], scores["ours"])).max()
    print(f"DNSMOS, {describe_speeds(clips, times)} None is off by more than {max_error:.5f}.")


def write_corpus(root: Path, clips: Clips, captions: list[str]) -> None:
    """Write the clips with their table, a noisy copy of each clip, and one recording of all the clips."""
    (root / "raw").mkdir()
    soundfile.write(root / "raw/all.flac", np.concatenate(clips), RATE_HZ)
    for index, clip in enumerate(clips):
        soundfile.write(root / f"{index}.flac", clip, RATE_HZ)
        soundfile.write(root / f"noisy{index}.flac", with_noise(clip, seed=index), RATE_HZ)
    with (root / "clips.csv").open("w", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(["path", "text"])
        writer.writerows([f"{index}.flac", caption] for index, caption in enumerate(captions))


def count_true(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}"


def measure_filters(clips: Clips, texts: list[str], args: argparse.Namespace) -> None:
    """Measure how well thresholds find swapped transcripts and noisy clips, and how cutting affects the WER."""
    captions, swapped_indices = with_swaps(texts)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_corpus(root, clips, captions)

        def run(stages: dict[str, Any], source: dict[str, Any]) -> tuple[list[Any], Any]:
            """Return the published clips and the run's summary."""
            summary = run_directly({"store": root / "store", "sources": [source], "stages": stages})
            return list(audiotok.open_dataset(root / "store")), summary

        transcribe = {"transcribe": {"model": args.model, "language": "en"}}
        clean_clips, _ = run(transcribe | {"quality": {}}, {"table": root / "clips.csv"})
        cut_clips, cut_summary = run(transcribe, {"audio": root / "raw", "cut": {}})
        noisy_clips, _ = run({"quality": {}}, {"audio": root / "noisy*.flac"})

    folder = find_whisper(args.model).folder()
    lengths = [clip["seconds"] for clip in cut_clips]
    cut_wer = word_error_rate(folder, [" ".join(texts)], [" ".join(clip["transcript"] for clip in cut_clips)])
    separate_wer = word_error_rate(folder, texts, [clip["transcript"] for clip in clean_clips])
    print(
        f"Joined: {len(cut_clips)} clips of {min(lengths):.1f} to {max(lengths):.1f} s, WER {cut_wer:.2%}, against "
        f"{separate_wer:.2%} one by one. {cut_summary['cut']['each']}"
    )

    swapped_cers = [clip["cer"] for index, clip in enumerate(clean_clips) if index in swapped_indices]
    correct_cers = [clip["cer"] for index, clip in enumerate(clean_clips) if index not in swapped_indices]
    for max_cer in (0.2, 0.3, 0.5):
        bad_rejected = count_true([cer > max_cer for cer in swapped_cers])
        good_rejected = count_true([cer > max_cer for cer in correct_cers])
        print(f"cer over {max_cer}: {bad_rejected} swapped transcripts, and {good_rejected} right ones.")
    for min_score in (2.3, 2.5, 2.8):
        bad_rejected = count_true([clip["dnsmos"] < min_score for clip in noisy_clips])
        good_rejected = count_true([clip["dnsmos"] < min_score for clip in clean_clips])
        print(f"dnsmos under {min_score}: {bad_rejected} clips with noise at 5 dB, and {good_rejected} clean ones.")


def measure_hallucination(_clips: Clips, _texts: list[str], args: argparse.Namespace) -> None:
    """Count the clips without speech that still get a transcript, and the reasons why the others do not."""
    with (args.sounds / "metadata.csv").open(encoding="utf-8") as table:
        paths = [args.sounds / row["file_name"] for row in csv.DictReader(table)]
    clips = [audiotok.read_audio(path, RATE_HZ)[0][: 30 * RATE_HZ] for path in paths]
    transcriber = Transcriber(find_whisper(args.model), None, "cpu")
    reasons = Counter(result.reject_reason for result in transcriber.transcribe([clip] for clip in clips))
    transcribed = reasons.pop(None, 0)
    print(f"Of {len(clips)} sounds that are no speech, {transcribed} get a transcript. The others: {reasons}")


def measure_memory(clips: Clips, _texts: list[str], _args: argparse.Namespace) -> None:
    """Measure the peak memory of a run with one worker, from one long recording to tokens.

    The decoded-audio cache is not counted, since its size is fixed.
    """
    ten_minutes = np.resize(np.concatenate(clips), 600 * RATE_HZ)
    for repeats in (1, 60):
        with tempfile.TemporaryDirectory() as scratch:
            with soundfile.SoundFile(f"{scratch}/talk.flac", "w", RATE_HZ, 1) as file:
                for repeat in range(repeats):
                    file.write(np.roll(ten_minutes, 9973 * repeat))  # rotated, so that the repeats differ
            recipe = {
                "store": f"{scratch}/store",
                "sources": [{"audio": f"{scratch}/*.flac", "cut": {}}],
                "workers": 1,
                "stages": {"codec": {"model": "dmel"}},
            }
            script = f"from audiotok.pipeline.direct import run_directly; run_directly({json.dumps(recipe)})"
            usage = measure_python("-c", script)
            print(
                f"{10 * repeats} minutes in one file, from cutting to dMel: "
                f"{usage.memory_mb:.0f} MB, {usage.seconds:.0f} s."
            )


BENCHMARKS = {
    "cut": measure_cutting,
    "whisper": measure_whisper,
    "dnsmos": measure_dnsmos,
    "finding": measure_filters,
    "invention": measure_hallucination,
    "memory": measure_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sounds", type=Path, help="a folder of audio without speech, with a metadata.csv")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--device", default="cpu", help="where `whisper` runs, such as cuda:0")
    parser.add_argument("--every", type=int, default=1, help="take every Nth clip")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for name in args.only:
        if name == "invention" and not args.sounds:
            continue
        clips, texts = librispeech(args.folder, args.every)
        BENCHMARKS[name](clips, texts, args)


if __name__ == "__main__":
    main()
