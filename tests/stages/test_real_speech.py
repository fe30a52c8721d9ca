"""Run the speech stages on real weights and real speech. `python -m benchmarks.speech` takes all of the clips."""

import numpy as np
import pytest

from tests.support.corpus import DATA, from_hub, needs_data
from tests.support.references import librispeech, whisper_generate, word_error_rate
from tests.support.spoiling import with_noise, with_swaps
from tests.support.transcription import NOISE, transcriber

WHISPER = "openai/whisper-base"


@pytest.fixture
def whisper():
    return from_hub(WHISPER, "generation_config.json", "normalizer.json")


@needs_data
def test_joined_sentences_come_back_and_swapped_transcripts_are_found(corpus, whisper):
    clips, texts = librispeech(DATA / "speech", 5)
    names = [corpus.clip(f"{at}.flac", samples=it).name for at, it in enumerate(clips)]
    captions, swapped = with_swaps(texts)
    corpus.table("clips.csv", "path,text", zip(names, captions, strict=True))
    corpus.clip("raw/all.flac", samples=np.concatenate(clips))
    sources = [{"table": "clips.csv"}, {"audio": "raw", "cut": {"min_seconds": 3, "max_seconds": 20}}]
    summary = corpus.run(sources=sources, stages={"transcribe": {"model": WHISPER, "language": "en"}})
    apart, cut = list(corpus.data())[:20], list(corpus.data())[20:]
    assert {at for at, it in enumerate(apart) if it["cer"] > 0.5} == swapped
    assert all(3 <= it["seconds"] <= 20 and it["model_labelled"] for it in cut)
    assert summary["cut"]["too_short"] == 0
    one_by_one = word_error_rate(whisper, texts, [it["transcript"] for it in apart])
    together = word_error_rate(whisper, [" ".join(texts)], [" ".join(it["captions"][0] for it in cut)])
    assert one_by_one < 0.15
    assert abs(together - one_by_one) <= 0.03


@needs_data
def test_whisper_says_what_transformers_does_and_not_what_it_invents(whisper):
    clips, _ = librispeech(DATA / "speech", 50)
    full = np.concatenate([*clips, *clips, *clips])[: 29 * 16_000]  # which leaves no padding to thin
    theirs, ours = whisper_generate(whisper), transcriber(whisper)
    [said, *invented] = ours.transcribe([it] for it in (full, NOISE, np.zeros(16_000, "f")))
    assert (said.text, said.language) == (theirs(full), "en")
    assert theirs(NOISE)
    assert [(it.text, it.reject_reason) for it in invented] == [("", "no_speech")] * 2


@needs_data
def test_dnsmos_finds_noise_and_wins_the_mining(corpus):
    clips = [it[:64_000] for it in librispeech(DATA / "speech", 20)[0]]
    for at, clip in enumerate(clips):
        corpus.clip(f"clean{at}.wav", samples=clip)
        corpus.clip(f"noisy{at}.wav", samples=with_noise(clip))
    corpus.table("clips.csv", "path,text", [[f"{kind}{at}.wav", at] for at in range(5) for kind in ("noisy", "clean")])
    summary = corpus.run(stages={"quality": {}}, pairs={"mine": {"by": "dnsmos", "chosen_no_worse_than": 2.3}})
    assert [it["dnsmos"] > 2.3 for it in corpus.data()] == [False, True] * 5
    assert summary["pairs"]["kept"] == 5
