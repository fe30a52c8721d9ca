"""Each row is transcribed in its own language, and Whisper's failures are mended or flagged."""

import json
import shutil

import numpy as np
import pytest

import audiotok
from audiotok.models.speech import transcriber as transcriber_module
from audiotok.models.speech.whisper_model import WhisperTraits
from tests.support.corpus import DATA, computed, from_hub, needs_data, plan, spoken, voice
from tests.support.references import librispeech, whisper_generate
from tests.support.releases import SECOND_RELEASE, unpacked
from tests.support.servers import command
from tests.support.transcription import transcriber

WHISPER = "openai/whisper-base"
CASES = DATA / "cases-speech"


@pytest.fixture
def whisper():
    return from_hub(WHISPER, "generation_config.json", "normalizer.json")


def write_rows(corpus, column, *captions_and_languages):
    rows = []
    for index, (caption, language) in enumerate(captions_and_languages):
        rows.append([corpus.clip(f"{index}.wav", samples=voice(index, 1.5)).name, caption, language])
    corpus.table("clips.csv", f"path,text,{column}", rows)


@pytest.mark.parametrize("column", ["language", "Lang", "locale"])
@pytest.mark.slow
def test_row_s_language_wins_and_one_that_whisper_lacks_gives_no_score(corpus, tiny_whisper, column):
    write_rows(corpus, column, ("a", "de-AT"), ("b", " Tamil"), ("c", ""), ("d", "und"), ("e", "tw"), ("", "tw"))
    stages = {"transcribe": {"model": tiny_whisper, "language": "en"}}
    summary = corpus.run(stages=stages, filters={"where": {"cer": {"max": 1000}}}, gates={"max_rejected": 1})
    assert [clip["language"] for clip in corpus.data()] == ["de", "ta", "en", "en", None]
    assert [clip["cer"] is None for clip in corpus.data()] == [False] * 4 + [True]
    assert corpus.reasons() == {6: "unknown_language"}
    assert any("have no cer" in warning and "4.wav" in warning for warning in summary["warnings"])


@pytest.mark.slow
def test_changing_one_row_s_language_transcribes_only_that_row(corpus, tiny_whisper):
    write_rows(corpus, "language", ("a", "de"), ("b", "ta"))
    corpus.run(stages={"transcribe": {"model": tiny_whisper}})
    write_rows(corpus, "language", ("a", "de"), ("b", "en"))
    assert computed(plan(corpus.recipe_path))["transcribe"] == 1
    assert computed(corpus.run(stages={"transcribe": {"model": tiny_whisper}}))["transcribe"] == 1
    assert corpus.data()[1]["language"] == "en"


def test_tags_and_names_become_whisper_s_codes():
    traits = WhisperTraits({code: code for code in ("en", "he", "jw", "no", "tl", "yue", "zh")}, None, False)
    given = ["EN_us", "eng", "iw", "jv", "nb-NO", "fil", "yue", "zh-Hant", "cmn", "tw", "not a language", "x"]
    expected = ["en", "en", "he", "jw", "no", "tl", "yue", "zh", "zh", None, None, None]
    assert [traits.code_of(language) for language in given] == expected


@pytest.mark.parametrize("setting", [{"language": "tamil"}, {"language": "<|ta|>"}, {"forced_decoder_ids": [[1, 260]]}])
def test_fine_tuned_model_uses_its_own_language(tiny_whisper, tmp_path, setting):
    config_file = shutil.copytree(tiny_whisper, tmp_path / "tuned") / "generation_config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | setting))
    clips = [[voice(index, 1)] for index in range(4)]
    assert {said.language for said in transcriber(tiny_whisper).transcribe(clips)} != {"ta"}
    assert {said.language for said in transcriber(config_file.parent).transcribe(clips)} == {"ta"}
    assert {said.language for said in transcriber(config_file.parent, "de").transcribe(clips)} == {"de"}


def test_plan_refuses_a_language_that_whisper_lacks(corpus, tiny_whisper):
    corpus.captioned(1)
    with pytest.raises(audiotok.AudiotokError, match="does not know the language 'twi'"):
        plan(corpus.recipe(stages={"transcribe": {"model": tiny_whisper, "language": "Twi"}}))


@pytest.mark.slow
def test_asking_for_confidence_transcribes_nothing_again(corpus, tiny_whisper):
    write_rows(corpus, "note", ("a", ""), ("b", ""))
    corpus.run(stages={"transcribe": {"model": tiny_whisper}})
    assert "confidence" not in corpus.data()[0]
    with pytest.raises(audiotok.AudiotokError, match="confidence: true"):
        corpus.run(stages={"transcribe": {"model": tiny_whisper}}, filters={"where": {"confidence": {"min": 0.5}}})
    summary = corpus.run(stages={"transcribe": {"model": tiny_whisper, "confidence": True}})
    assert computed(summary)["transcribe"] == 0
    assert all(0 <= clip["confidence"] <= 1 for clip in corpus.data())


def test_window_that_runs_out_of_tokens_is_transcribed_in_parts(tiny_whisper):
    """Here the decoder has room for few tokens, and never ends by itself in a window of over 5 s."""
    model = transcriber(tiny_whisper, "en")
    samples = spoken(4, 0.6, 4)
    read_tokens = model._decoder._read_tokens

    def run_out_in_long_windows(window, *row):
        read_tokens(window, *row)
        if window.audio_frames > 500:
            window.decoding.ending = "token_limit"

    model._decoder._read_tokens = run_out_in_long_windows
    [said] = model.transcribe_in_detail([[samples]], [None])
    assert said.transcript.reject_reason is None
    starts = [word.start for word in said.words]
    assert starts == sorted(starts)
    assert starts[0] < 4000 < 4600 < starts[-1] + 300


@needs_data
def test_invented_text_is_rejected_and_the_row_s_language_is_used(corpus, whisper):
    sources = [{"audio": CASES / "invented-text/clips", "constants": {"language": "en"}}]
    sources += [{"table": CASES / "language-of-row/clips.csv"}]
    corpus.run(sources=sources, stages={"transcribe": {"model": WHISPER}}, gates={"max_rejected": 1})
    speech, accented = corpus.data()
    assert (speech["captions"], corpus.reasons()) == (["in being comparatively modern."], {1: "no_speech"})
    assert (accented["language"], accented["cer"] < 0.3) == ("en", True)


@needs_data
def test_words_that_whisper_leaves_out_are_recovered_or_else_flagged(corpus, whisper, monkeypatch):
    keys = {"sources": [{"audio": CASES / "words-left-out/clips", "cut": {}}]}
    keys["stages"] = {"transcribe": {"model": WHISPER, "language": "en", "confidence": True}}
    corpus.run(**keys)
    [clip] = corpus.data()
    assert (len(clip["captions"][0].split()), clip["captions"][0][-25:]) == (31, "has never been surpassed.")

    monkeypatch.setattr(transcriber_module, "MAX_SPLIT_DEPTH", 0)
    call = CASES / "words-left-out/clips/call.ogg"
    corpus.table("clips.csv", "path,text", [[shutil.copyfile(call, corpus.root / "a.ogg"), "words"], [call, ""]])
    shutil.rmtree(corpus.store)
    summary = corpus.run(stages=keys["stages"], gates={"max_rejected": 1})
    assert corpus.reasons() == {2: "words_left_out"}
    assert corpus.data()[0]["confidence"] < 0.75 * clip["confidence"]
    assert any("leaves out some of their speech" in warning for warning in summary["warnings"])


@needs_data
def test_exact_gives_transformers_words(corpus, whisper):
    clips, _ = librispeech(DATA / "speech", 33)
    corpus.name_clips(
        [corpus.clip(f"{index}.wav", samples=clip, subtype="FLOAT").name for index, clip in enumerate(clips)]
    )
    corpus.run(stages={"transcribe": {"model": WHISPER, "language": "en", "exact": True}})
    generate = whisper_generate(whisper, language="en", task="transcribe")
    assert [clip["transcript"] for clip in corpus.data()] == [generate(clip) for clip in clips]


@needs_data
def test_after_an_upgrade_only_the_wrong_transcripts_are_made_again(corpus, whisper, server):
    names = ("invented-text/clips/speech.ogg", "invented-text/clips/sneeze.ogg", "words-left-out/clips/call.ogg")
    rows = [[CASES / name, "", "en"] for name in (*names, "language-of-row/a.mp3")]
    quiet = corpus.clip("quiet.wav", samples=audiotok.read_audio(CASES / names[0], 16_000)[0] / 3000, subtype="FLOAT")
    corpus.table("clips.csv", "path,text,language", [*rows, [quiet, "", "en"]])
    recipe = corpus.recipe(stages={"transcribe": {"model": WHISPER}}, gates={"max_rejected": 1, "max_shrink": 1})
    release = unpacked(SECOND_RELEASE)
    done = command("python", "-m", "audiotok", "run", recipe, cwd=release, env={"PYTHONPATH": release})
    assert done.returncode == 0, done.stderr

    assert audiotok.run(recipe)["stages"]["transcribe"] == {"computed": 4, "cached": 1}
    assert corpus.reasons() == {2: "no_speech"}
    word_counts = [len(clip["captions"][0].split()) for clip in corpus.data()]
    np.testing.assert_array_equal(word_counts[:2], [4, 31])
