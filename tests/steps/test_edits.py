"""Edits drop, keep and correct clips on every later run, and compute no more than they must."""

import random
from itertools import pairwise

import pytest

from audiotok import AudiotokError
from audiotok.models.speech.cutting import SpeechSegment, join_into_clips
from audiotok.models.speech.fixed_spans import join_around_spans
from tests.support.corpus import DMEL, cli, computed, plan, sound, spoken, whole
from tests.support.subtitle_text import srt

PLUGIN = """
import audiotok

@audiotok.register_stage("size")
def size(samples):
    return {"size": len(samples)}
"""


def run_with_edits(corpus, *rows, **keys):
    """Run with an edits file. A row is (id, action, text, speaker), and may stop early."""
    corpus.table("edits.csv", "id,action,text,speaker", rows)
    return corpus.run(edits="edits.csv", **keys)


def by_id(corpus, column):
    return {clip["id"]: clip[column] for clip in corpus.data()}


@pytest.mark.slow
def test_edits_drop_and_correct_and_only_a_stage_that_reads_captions_computes(corpus, tiny_clap):
    corpus.captioned(4)
    keys = {"stages": DMEL | {"clap": {"model": tiny_clap, "audio": True}}}
    corpus.run(**keys)
    unedited = whole(corpus.store)
    rows = [["clips/0.wav", "drop"], ["clips/1.wav", "", "Fixed."], ["clips/2.wav", "", "", "Ann"]]

    summary = run_with_edits(corpus, *rows, **keys)
    assert {name: count for name, count in computed(summary).items() if count} == {"clap": 1, "clap_score": 1}
    assert (summary["reasons"], summary["warnings"]) == ({"dropped_by_edit": 1}, [])
    assert by_id(corpus, "captions")["clips/1.wav"] == ["Fixed."]
    assert by_id(corpus, "speaker") == {"clips/1.wav": None, "clips/2.wav": "Ann", "clips/3.wav": None}
    assert cli("diff", corpus.store).partition("edits: ")[2].splitlines()[:4] == [
        "3 changed",
        "  clips/0.wav: dropped",
        "  clips/1.wav: text 'caption of 1.wav' to 'Fixed.'",
        "  clips/2.wav: speaker set to 'Ann'",
    ]

    assert not run_with_edits(corpus, *rows[::-1], **keys)["changed"]
    assert not any(computed(run_with_edits(corpus, **keys)).values())
    assert whole(corpus.store) == unedited


@pytest.mark.parametrize(
    "filters",
    [
        {"min_seconds": 0.32},
        {"where": {"size": {"min": 5000}}},
        {"where": {"text": {"none_of": "caption of 0.wav"}}},
        {"where": {"id": {"none_of": "clips/0.wav"}}},
    ],
)
def test_keep_overrules_a_filter_wherever_it_runs(corpus, filters):
    corpus.captioned(3)
    (corpus.root / "own.py").write_text(PLUGIN)
    keys = {"plugins": "own.py", "stages": DMEL | {"size": {}}, "filters": filters}
    assert corpus.run(**keys)["clips"] == 2
    assert run_with_edits(corpus, ["clips/1.wav", "keep"], **keys)["clips"] == 2
    summary = run_with_edits(corpus, ["clips/0.wav", "keep"], **keys)
    assert (summary["clips"], computed(summary)["codec"]) == (3, 1)


def test_filters_judge_the_edited_text_and_speaker(corpus):
    rows = [["0.wav", "", "ann"], ["1.wav", "words", "bob"], ["2.wav", "words", "ann"], ["3.wav", "", "bob"]]
    corpus.captioned(4)
    corpus.table("clips.csv", "file_name,text,speaker", rows)
    edits = [["clips/0.wav", "", "Found."], ["clips/1.wav", "", "", "ann"]]
    edits += [["clips/2.wav", "", "", "bob"], ["clips/3.wav", "", "", "ann"]]
    run_with_edits(corpus, *edits, filters={"where": {"speaker": "ann"}})
    assert by_id(corpus, "captions") == {"clips/0.wav": ["Found."], "clips/1.wav": ["words"]}


def test_keep_overrules_the_dropping_of_a_duplicate(corpus):
    for name in corpus.name_clips(["a.wav", "b.wav"]):
        corpus.clip(name, samples=sound("same", 1))
    assert corpus.run(duplicates="drop")["clips"] == 1
    assert run_with_edits(corpus, ["clips/b.wav", "keep"], duplicates="drop")["clips"] == 2


def test_edit_without_effect_is_a_warning_with_its_line_in_a_run_and_in_a_plan(corpus):
    corpus.captioned(2)
    corpus.name_clips(["0.wav", "1.wav", "gone.wav"])
    summary = run_with_edits(corpus, ["clips/0.wav", "drop"], ["1.wav", "drop"], ["clips/gone.wav", "keep"])
    unmatched, rejected = summary["warnings"]
    assert "line 3 (1.wav)" in unmatched
    assert "line 4 (clips/gone.wav is rejected as missing_audio)" in rejected
    assert {unmatched, rejected} <= set(plan(corpus.recipe_path)["warnings"])


def test_malformed_edits_stop_the_run_before_anything_is_published(corpus):
    corpus.captioned(1)
    with pytest.raises(AudiotokError, match=r"edits\.csv, line 2"):
        run_with_edits(corpus, ["clips/0.wav", "remove"])
    assert not (corpus.store / "versions").exists()


def test_dropping_many_clips_is_no_accident_that_a_gate_should_stop(corpus):
    corpus.captioned(4)
    corpus.run(gates={"max_shrink": 0.1})
    drops = [[f"clips/{number}.wav", "drop"] for number in range(3)]
    assert run_with_edits(corpus, *drops, gates={"max_shrink": 0.1})["clips"] == 1


@pytest.mark.slow
def test_corrected_text_is_not_model_labelled_and_whisper_does_not_run_again(corpus, tiny_whisper):
    for name in "ab":
        corpus.clip(f"raw/{name}.wav", samples=spoken(1, name=name))
    keys = {"sources": [{"audio": "raw"}], "stages": DMEL | {"transcribe": {"model": tiny_whisper, "language": "en"}}}
    corpus.run(**keys)
    assert by_id(corpus, "model_labelled") == {"raw/a.wav": True, "raw/b.wav": True}
    counts = computed(run_with_edits(corpus, ["raw/a.wav", "", "What was said."], **keys))
    assert by_id(corpus, "model_labelled") == {"raw/a.wav": False, "raw/b.wav": True}
    assert by_id(corpus, "captions")["raw/a.wav"] == ["What was said."]
    assert counts["codec"] == counts["transcribe"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("with_subtitles", [False, True])
def test_edited_spans_survive_other_settings_of_cut(corpus, with_subtitles):
    corpus.clip("raw/talk.wav", samples=spoken(*[2, 0.7] * 8))
    if with_subtitles:
        cues = [(2.7 * index, 2.7 * index + 2, f"Line {index}.") for index in range(8)]
        (corpus.root / "raw/talk.srt").write_text(srt(*cues))

    def run_cut(*edits, **cut):
        return run_with_edits(corpus, *edits, sources=[{"audio": "raw", "cut": cut}])

    run_cut(min_seconds=1, max_seconds=3)
    before = list(corpus.data())
    assert len(before) == 8
    dropped, corrected, kept = before[1], before[4], before[7]
    edits = [dropped["id"], "drop"], [corrected["id"], "", "Fixed."], [kept["id"], "keep"]
    assert computed(run_cut(*edits, min_seconds=1, max_seconds=3))["codec"] == 0
    assert [clip["id"] for clip in corpus.data()] == [clip["id"] for clip in before if clip is not dropped]

    summary = run_cut(*edits, min_seconds=4, max_seconds=12)
    clips = list(corpus.data())
    captions = by_id(corpus, "captions")
    assert not [warning for warning in summary["warnings"] if "edit" in warning.lower()]
    assert (captions[corrected["id"]], captions[kept["id"]]) == (["Fixed."], kept["captions"])
    assert sum(clip["seconds"] > 4 for clip in clips) == 2
    assert all(left["end_s"] <= right["start_s"] for left, right in pairwise(clips))
    assert all(clip["end_s"] <= dropped["start_s"] or dropped["end_s"] <= clip["start_s"] for clip in clips)


@pytest.mark.slow
def test_recording_s_id_stands_for_its_clips_unless_one_has_an_edit_of_its_own(corpus):
    for name in "ab":
        corpus.clip(f"raw/{name}.wav", samples=spoken(2, 1, 2, name=name))
    keys = {"sources": [{"audio": "raw", "cut": {"min_seconds": 1, "max_seconds": 3}}]}
    corpus.run(**keys)
    first_of_a, _, *clips_of_b = by_id(corpus, "speaker")
    run_with_edits(corpus, ["raw/a.wav", "drop"], [first_of_a, "keep"], ["raw/b.wav", "", "", "Bo"], **keys)
    assert by_id(corpus, "speaker") == {first_of_a: None} | dict.fromkeys(clips_of_b, "Bo")


def test_any_fixed_span_becomes_a_clip_that_no_other_clip_overlaps():
    chance = random.Random(0)
    for _ in range(400):
        times = sorted(chance.sample(range(0, 60_000, 50), 2 * chance.randint(1, 15)))
        text = chance.choice(["", "word"])
        segments = [SpeechSegment(start, end, text=text) for start, end in zip(times[::2], times[1::2], strict=True)]
        bounds = chance.choice([(500, 4000), (3000, 15_000)])
        spans = {tuple(sorted(chance.sample(range(0, 60_000, 50), 2))) for _ in range(chance.randint(1, 3))}

        clips = [clip[:2] for clip in join_around_spans(segments, spans, bounds, 60_000) if not clip.reason]
        assert spans <= set(clips)
        for start, end in set(clips) - spans:
            assert bounds[0] <= end - start <= bounds[1]
            assert all(end <= span_start or span_end <= start for span_start, span_end in spans)

        usual = join_into_clips(segments, *bounds)
        edited = [excerpt[:2] for excerpt in usual if not excerpt.reason][:1]
        assert join_around_spans(segments, edited, bounds, 60_000) == usual
