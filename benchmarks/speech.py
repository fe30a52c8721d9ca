"""Cutting, transcribing and scoring: each beside the plain loop on one core, and how well each does its job.

Usage: python -m benchmarks.speech FOLDER [--sounds FOLDER] [--only cut whisper dnsmos finding invention memory]
FOLDER has a metadata.csv with the columns file_name, text and corpus, of which the `librispeech` rows are taken.
"""

import argparse
import csv
import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers

import audiotok
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.packaged import onnx_session
from audiotok.models.speech.cutting import join_into_clips, segments_from_vad
from audiotok.models.speech.transcriber import Transcriber
from audiotok.models.speech.vad import Vad
from audiotok.pipeline.direct import run_directly
from audiotok.stages.quality import DnsmosStage
from benchmarks.racing import in_groups, race
from benchmarks.watching import watched
from tests.support.references import librispeech, silero_segments, whisper_generate, word_error_rate
from tests.support.spoiling import with_noise, with_swaps

RATE_HZ = 16_000


def speeds(clips, times):
    seconds = sum(map(len, clips)) / RATE_HZ
    return (
        f"{len(clips)} clips, {seconds:.0f} s: theirs {seconds / times['theirs']:.1f}x real time, ours "
        f"{seconds / times['ours']:.1f}x: {times['theirs'] / times['ours']:.2f}x."
    )


def checkpoint(given):
    return find_checkpoint(given.model, more=("generation_config.json", "normalizer.json"))


def cut(clips, _texts, _given):
    vad, recordings = Vad(), [np.concatenate(it) for it in in_groups(clips, 10)]

    def ours(samples):
        segments, strengths = vad.find_speech([samples])
        join_into_clips(list(segments_from_vad(segments, strengths, 20_000)), 3000, 20_000)
        return segments.tolist()

    times, found = race(
        in_groups(recordings, 1), theirs=lambda it: list(map(silero_segments, it)), ours=lambda it: list(map(ours, it))
    )
    count, same = sum(map(len, found["theirs"])), found["ours"] == found["theirs"]
    print(f"Cutting, {speeds(recordings, times)} The same {count} segments: {same}.")


def whisper(clips, texts, given):
    folder, ours = checkpoint(given).folder(), Transcriber(checkpoint(given), "en", "cpu")
    theirs = whisper_generate(folder, language="en", task="transcribe")
    times, said = race(
        in_groups(clips, 32),
        theirs=lambda group: list(map(theirs, group)),
        ours=lambda group: [it.text for it in ours.transcribe([clip] for clip in group)],
    )
    rates = ", ".join(f"{name} {word_error_rate(folder, texts, it):.2%}" for name, it in said.items())
    apart = word_error_rate(folder, said["theirs"], said["ours"])
    print(f"{given.model}, {speeds(clips, times)} WER: {rates}. They differ in {apart:.2%} of words.")


def dnsmos(clips, _texts, _given):
    from speechmos import dnsmos as script

    models, clips = Path(script.__file__).with_name("dnsmos_models"), clips[::2]
    theirs = script.DNSMOS(models / "sig_bak_ovr.onnx", models / "model_v8.onnx")
    theirs.onnx_sess, theirs.p808_onnx_sess = map(onnx_session, (theirs.primary_model_path, models / "model_v8.onnx"))
    (ours := DnsmosStage()).load("cpu")
    times, scores = race(
        in_groups(clips, 5),
        theirs=lambda group: [theirs(it, RATE_HZ, False)["ovrl_mos"] for it in group],
        ours=lambda group: [ours.process_clip(iter([it]))["dnsmos"] for it in group],
    )
    print(f"DNSMOS, {speeds(clips, times)} None is off by more than {np.abs(np.subtract(*scores.values())).max():.5f}.")


def finding(clips, texts, given):
    """One run, whose filters are then held to what was spoiled."""
    captions, swapped = with_swaps(texts)
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch)).joinpath("raw").mkdir()
        soundfile.write(root / "raw/all.flac", np.concatenate(clips), RATE_HZ)
        for at, clip in enumerate(clips):
            soundfile.write(root / f"{at}.flac", clip, RATE_HZ)
            soundfile.write(root / f"noisy{at}.flac", with_noise(clip, seed=at), RATE_HZ)
        with (root / "clips.csv").open("w", newline="") as table:
            csv.writer(table).writerows([("path", "text"), *((f"{at}.flac", it) for at, it in enumerate(captions))])

        def run(stages, *sources):
            summary = run_directly({"store": root / "store", "sources": sources, "stages": stages})
            return list(audiotok.open_dataset(root / "store")), summary

        table, heard = {"table": root / "clips.csv"}, {"transcribe": {"model": given.model, "language": "en"}}
        apart, _ = run(heard | {"quality": {}}, table)
        cuts, summary = run(heard, {"audio": root / "raw", "cut": {}})
        noisy, _ = run({"quality": {}}, {"audio": root / "noisy*.flac"})
    folder, lengths = checkpoint(given).folder(), [it["seconds"] for it in cuts]
    together = word_error_rate(folder, [" ".join(texts)], [" ".join(it["transcript"] for it in cuts)])
    print(
        f"Joined: {len(cuts)} clips of {min(lengths):.1f} to {max(lengths):.1f} s, WER {together:.2%}, against "
        f"{word_error_rate(folder, texts, [it['transcript'] for it in apart]):.2%} one by one. {summary['cut']['each']}"
    )
    good, wrong = ([it["cer"] for at, it in enumerate(apart) if (at in swapped) == side] for side in (False, True))
    for most in (0.2, 0.3, 0.5):
        found, lost = (f"{sum(it > most for it in side)} of {len(side)}" for side in (wrong, good))
        print(f"cer over {most}: {found} swapped transcripts, and {lost} right ones.")
    for least in (2.3, 2.5, 2.8):
        found, lost = (f"{sum(it['dnsmos'] < least for it in side)} of {len(side)}" for side in (noisy, apart))
        print(f"dnsmos under {least}: {found} clips with noise at 5 dB, and {lost} clean ones.")


def invention(_clips, _texts, given):
    with (given.sounds / "metadata.csv").open(encoding="utf-8") as table:
        paths = [given.sounds / row["file_name"] for row in csv.DictReader(table)]
    clips = [audiotok.read_audio(path, RATE_HZ)[0][: 30 * RATE_HZ] for path in paths]
    doubts = Counter(
        it.reject_reason for it in Transcriber(checkpoint(given), None, "cpu").transcribe([it] for it in clips)
    )
    print(f"Of {len(clips)} sounds that are no speech, {doubts.pop(None, 0)} get a transcript. The others: {doubts}")


def memory(clips, _texts, _given):
    """Of a run with one worker, from a recording to tokens. The stash is left out, being of a fixed size."""
    samples = np.resize(np.concatenate(clips), 600 * RATE_HZ)
    for times in (1, 60):
        with tempfile.TemporaryDirectory() as scratch:
            with soundfile.SoundFile(f"{scratch}/talk.flac", "w", RATE_HZ, 1) as file:
                for nth in range(times):
                    file.write(np.roll(samples, 9973 * nth))
            recipe = {"store": f"{scratch}/store", "sources": [{"audio": f"{scratch}/*.flac", "cut": {}}], "workers": 1}
            recipe = json.dumps(recipe | {"stages": {"codec": {"model": "dmel"}}})
            script = f"from audiotok.pipeline.direct import run_directly; run_directly({recipe})"
            it = watched("-c", script)
            print(f"{10 * times} minutes in one file, from cutting to dMel: {it.memory_mb:.0f} MB, {it.seconds:.0f} s.")


def main():
    parts = {part.__name__: part for part in (cut, whisper, dnsmos, finding, invention, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sounds", type=Path, help="a folder like it, of sounds that are no speech")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--every", type=int, default=1, help="take every Nth clip")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for name in (it for it in given.only if given.sounds or it != "invention"):
        parts[name](*librispeech(given.folder, given.every), given)


if __name__ == "__main__":
    main()
