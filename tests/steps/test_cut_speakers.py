"""With `speakers`, no clip has two voices, however its recording is cut."""

import zipfile

import numpy as np
import pytest

import audiotok
from audiotok import AudiotokError
from audiotok.models.speech.vad import Vad
from audiotok.pipeline.summary import summary_lines
from audiotok.steps.cut.turn_stages import DEFAULT_SEGMENTATION_MODEL
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.versions import Store
from tests.support.conversations import Conversation, TrueTurn, make_conversation, trimmed_sentences
from tests.support.corpus import DATA, computed, from_hub, needs_data, plan, real_rows
from tests.support.speaker_graphs import real_embedder, real_graph, rttm, talk
from tests.support.subtitle_text import srt

# The speaker changes in a short pause, with no pause, and through an overlap.
TURNS = (("ann", 0.5, 4.5), ("bob", 4.7, 8.5), ("cy", 8.5, 13), ("ann", 12, 16))
TRUTH = Conversation(None, [TrueTurn(*turn) for turn in TURNS])
DURATIONS = ("kept", "silent", "too_short", "too_long", "overlap", "several_speakers", "not_in_rttm")


@pytest.fixture
def podcast(corpus, tiny_segmenter):
    corpus.clip("raw/talk.wav", samples=talk(*TURNS))

    def keys(audio="raw", **cut):
        cut = {"speakers": True, "segmentation_model": tiny_segmenter, "min_seconds": 2, **cut}
        return {"sources": [{"audio": audio, "cut": cut}], "stages": {}, "gates": {"max_rejected": 1, "max_shrink": 1}}

    corpus.keys = keys
    return corpus


def spans(corpus):
    return [(clip["speaker"], clip["start_s"], clip["end_s"]) for clip in corpus.data()]


def speech_seconds(corpus, start, end):
    """Return how much speech Silero finds between two times. It takes some of the made-up syllables for silence."""
    segments, _ = Vad().find_speech([audiotok.read_audio(corpus.root / "raw/talk.wav")[0]])
    return np.diff((segments / 16_000).clip(start, end)).sum()


def voices(corpus):
    """Return who really speaks in each clip, with None for a clip that has two voices."""
    return [None if TRUTH.is_mixed(clip) else TRUTH.main_speaker(clip) for clip in corpus.data()]


@pytest.mark.slow
def test_clips_have_one_voice_and_the_overlap_is_accounted_for(podcast):
    podcast.run(sources=[{"audio": "raw", "cut": {}}], stages={})
    assert None in voices(podcast)
    assert "overlap" not in podcast.data().recordings()

    summary = podcast.run(**podcast.keys(), exports=[{"format": "report", "to": "report.html"}])
    assert voices(podcast) == ["ann", "bob", "cy", "ann"]
    assert not any(start < 13 and end > 12 for _, start, end in spans(podcast))
    assert set(summary["reasons"]) == {"overlap"}
    assert speech_seconds(podcast, 12, 13) <= summary["cut"]["overlap"] < 1.2
    assert sum(summary["cut"][name] for name in DURATIONS) == pytest.approx(summary["cut"]["seconds"], abs=0.01)
    assert "s overlap" in dict(summary_lines(summary))["recording"]
    assert "Overlapped speech" in (podcast.root / "report.html").read_text()


@pytest.mark.slow
def test_model_runs_once_a_recording_and_a_plan_runs_it_only_to_measure(podcast):
    recipe = podcast.recipe(**podcast.keys())
    first_plan = plan(recipe)
    assert computed(first_plan) == {"cut": 1, "cut_speakers": 1}
    assert first_plan["rows"]["accepted"] < 4
    assert "without regard to speakers" in first_plan["warnings"][0]
    assert computed(plan(recipe, measure=True)) == {"cut": 1, "cut_speakers": 1}
    assert (plan(recipe)["rows"]["accepted"], plan(recipe)["warnings"]) == (4, [])

    podcast.run(**podcast.keys())
    collect_garbage(Store(podcast.store), keep=1)
    (podcast.root / "raw/talk.wav").rename(podcast.root / "raw/renamed.wav")
    summary = podcast.run(**podcast.keys(min_seconds=1, max_seconds=2.5))
    assert computed(summary) == {"cut": 0, "cut_speakers": 0}
    assert len(voices(podcast)) >= 8
    assert None not in voices(podcast)


@pytest.mark.slow
def test_sentences_are_split_where_the_speaker_changes(podcast, tiny_whisper):
    podcast.run(**podcast.keys(sentences=True, model=tiny_whisper, language="en"))
    assert voices(podcast) == ["ann", "bob", "cy", "ann"]


@pytest.mark.slow
def test_short_cues_of_two_speakers_are_not_joined_and_a_cue_with_both_is_rejected(podcast):
    cues = [(0.5, 3.5, "A."), (3.5, 4.6, "B."), (4.6, 5.6, "C."), (5.6, 7.6, "D."), (7.6, 10, "E."), (10, 14, "F.")]
    (podcast.root / "raw/talk.srt").write_text(srt(*cues))
    summary = podcast.run(**podcast.keys())
    assert [clip["captions"] for clip in podcast.data()] == [["A. B."], ["C. D."]]
    assert summary["reasons"] == {"several_speakers": 1, "overlap": 1}
    assert (summary["cut"]["several_speakers"], summary["cut"]["overlap"]) == (2.4, 4)

    (podcast.root / "raw/talk.srt").write_text(srt((0.5, 4.5, "<v Anna>A."), (4.7, 8.5, "B.")))
    (podcast.root / "raw/talk.rttm").write_text(rttm(*TURNS))
    podcast.run(**podcast.keys())
    assert spans(podcast) == [("Anna", 0.5, 4.5), ("bob", 4.7, 8.5)]


@pytest.mark.parametrize("audio", ["raw", "raw.zip"])
@pytest.mark.slow
def test_rttm_file_gives_the_turns_and_the_names_with_no_model(podcast, audio):
    def run_with(text):
        (podcast.root / "raw/talk.rttm").write_text(text, encoding="utf-16")
        with zipfile.ZipFile(podcast.root / "raw.zip", "w") as archive:
            for name in ("talk.wav", "talk.rttm"):
                archive.write(podcast.root / "raw" / name, name)
        return podcast.run(**podcast.keys(audio))

    summary = run_with(rttm(*TURNS) + rttm(("nobody", 0, 16), recording="another"))
    assert spans(podcast) == [("ann", 0.5, 4.5), ("bob", 4.7, 8.5), ("cy", 8.5, 12), ("ann", 13, 16)]
    assert (computed(summary)["cut_speakers"], summary["warnings"], summary["notes"]) == (0, [], [])
    assert (summary["cut"]["overlap"], summary["cut"]["each"][0]["cut_by"]) == (1, "talk.rttm")

    summary = run_with(rttm(("SPEAKER_00", 0.5, 4.5), ("SPEAKER_01", 13, 99)))
    assert spans(podcast) == [("SPEAKER_00", 0.5, 4.5), ("SPEAKER_01", 13, 16.5)]
    assert summary["cut"]["not_in_rttm"] == pytest.approx(speech_seconds(podcast, 4.75, 12.75), abs=0.25)
    assert ["past their end" in summary["warnings"][0], "only numbers" in summary["warnings"][1]] == [True, True]


@pytest.mark.slow
def test_long_rttm_turn_is_split_at_its_pauses(podcast):
    podcast.clip("raw/talk.wav", samples=talk(("ann", 0.5, 4), ("ann", 5, 9)))
    (podcast.root / "raw/talk.rttm").write_text(rttm(("ann", 0.5, 9)))
    podcast.run(**podcast.keys())
    assert spans(podcast) == [("ann", 0.5, 9)]
    podcast.run(**podcast.keys(max_seconds=6))
    assert spans(podcast) == [("ann", 0.5, pytest.approx(4.2, abs=0.2)), ("ann", pytest.approx(4.8, abs=0.2), 9)]


@pytest.mark.slow
def test_bad_unused_or_unmatched_rttm_file_is_reported(podcast):
    podcast.clip("raw/good.wav", samples=talk(("bob", 0, 3)))
    (podcast.root / "raw/talk.rttm").write_text("0.5 4.5 ann\n")
    (podcast.root / "raw/tlak.rttm").write_text(rttm(*TURNS))
    summary = podcast.run(**podcast.keys())
    [rejected] = podcast.data().rejects().to_dict("records")
    assert (rejected["reason"], rejected["detail"][:22]) == ("bad_rttm", "talk.rttm: line 1 is '")
    assert summary["warnings"] == [f"RTTM files that match no recording: 1, such as {podcast.root}/raw/tlak.rttm."]
    summary = podcast.run(sources=[{"audio": "raw", "cut": {}}], stages={})
    assert any("set `cut: {speakers: true}`" in warning for warning in summary["warnings"])


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ({"segmentation_model": "gone.onnx"}, r"no model at .*gone.onnx.*download onnx/model.onnx from https://"),
        ({"segmentation_model": "raw"}, r"it has no model.onnx.*download"),
        ({"segmentation_model": "junk.onnx"}, r"junk.onnx.*download"),
        ({"segmentation_model": "embedder.onnx"}, r"is not pyannote's segmentation model.*download"),
        ({"speakers": False}, "`segmentation_model` goes with `speakers: true`"),
    ],
)
def test_model_that_cannot_be_loaded_is_refused_before_any_work(podcast, tiny_embedder, cut, message):
    (podcast.root / "junk.onnx").write_text("<html>Not found</html>")
    (podcast.root / "embedder.onnx").symlink_to(tiny_embedder)
    with pytest.raises(AudiotokError, match=message):
        podcast.run(**podcast.keys(**cut))
    assert not podcast.store.exists()


def real_source(**cut):
    real_graph(DEFAULT_SEGMENTATION_MODEL)
    return [{"audio": "raw", "cut": {"speakers": True, **cut}}]


@needs_data
def test_real_call_has_no_mixed_clip_and_its_two_voices_get_two_names(corpus):
    call = Conversation.from_files(DATA / "conversation/sample.flac", DATA / "conversation/sample.rttm")
    call.save(corpus.root / "raw/call.flac")
    corpus.run(sources=real_source(), stages={})
    assert len(corpus.data()) >= 3
    assert not any(map(call.is_mixed, corpus.data()))

    corpus.run(sources=real_source(), stages={"speaker": {"model": real_embedder()}})
    named_people = {(clip["speaker"], call.main_speaker(clip)) for clip in corpus.data()}
    assert len(named_people) == len(dict(named_people)) == len(set(dict(named_people).values())) == 2


@needs_data
def test_real_readers_of_one_text_get_their_own_sentences(corpus):
    from_hub("openai/whisper-tiny")
    sentences = trimmed_sentences(DATA / "speech", ("3005", "533"))
    sentences = {reader: own[:3] for reader, own in sentences.items()}
    conversation = make_conversation(sentences, seed=0)
    conversation.save(corpus.root / "raw/play.flac")
    text_by_length = {
        (reader, len(samples)): row["text"]
        for reader, own in sentences.items()
        for samples, row in zip(own, (row for row in real_rows("speech") if row["speaker"] == reader), strict=False)
    }
    texts = [text_by_length[turn.speaker, round((turn.end - turn.start) * 16_000)] for turn in conversation.turns]
    (corpus.root / "raw/play.txt").write_text(" ".join(f"{text.capitalize()}." for text in texts))
    whisper = {"text": True, "model": "openai/whisper-tiny", "language": "en", "min_seconds": 6}

    corpus.run(sources=[{"audio": "raw", "cut": whisper}], stages={})
    assert any(map(conversation.is_mixed, corpus.data()))
    corpus.run(sources=real_source(**whisper), stages={})
    clips = list(audiotok.open_dataset(corpus.store))
    assert clips
    assert not any(map(conversation.is_mixed, clips))
    assert {clip["captions"][0].lower().removesuffix(".") for clip in clips} <= set(texts)
