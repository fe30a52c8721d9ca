"""The speaker stage scores voices, and names the clips that have no speaker."""

import re
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from audiotok import AudiotokError
from audiotok.pipeline.run import Run
from audiotok.pipeline.summary import summary_lines
from audiotok.runtime.workers.jobs import PickledStage
from audiotok.runtime.workers.pool import WorkerPool
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.versions import Store
from tests.support.conversations import Conversation, make_conversation, trimmed_sentences
from tests.support.corpus import DATA, DMEL, computed, needs_data, plan, whole
from tests.support.speaker_graphs import WIDTH, real_embedder, rttm, said_by, save_random_embedder, talk
from tests.support.transcription import transcriber
from tests.support.vocabularies import save_small_tokenizer

GROUP_NAME = r"voice-[0-9a-f]{10}-(\d)"


@pytest.fixture
def show(corpus, tiny_segmenter, tiny_embedder):
    """Return a corpus with two episodes, and an example of each voice. Bob speaks first in one, and Cy in the other."""
    corpus.clip("raw/1.wav", samples=talk(("bob", 0, 2), ("ann", 2.2, 4.4), ("cy", 4.6, 6.6), ("bob", 6.8, 9)))
    corpus.clip("raw/2.wav", samples=talk(("cy", 0, 2.4), ("ann", 2.6, 5)))
    for speaker in ("ann", "bob", "cy"):
        corpus.clip(f"voices/{speaker}.wav", samples=said_by(speaker, 3, take="example"))

    def keys(*voices, stages=None, source=None, **speaker):
        cut = {"speakers": True, "segmentation_model": tiny_segmenter, "min_seconds": 1.5}
        speaker = {"model": tiny_embedder, "voices": {name: f"voices/{name}.wav" for name in voices}, **speaker}
        source = {"audio": "raw", "cut": cut, **(source or {})}
        source = {key: value for key, value in source.items() if value is not None}
        return {"sources": [source], "stages": {"speaker": speaker, **(stages or {})}}

    corpus.keys = keys
    return corpus


def speakers(corpus):
    return [clip["speaker"] for clip in corpus.data()]


def short_speakers(corpus):
    """Return the speakers, with only the number of each group."""
    return [re.sub(GROUP_NAME, r"\1", speaker) for speaker in speakers(corpus)]


def table_source(corpus, header, *rows):
    """Write a table and a clip for each row, whose first cell says who speaks in it. Return the keys of its source."""
    for index, (people, *_) in enumerate(rows):
        samples = np.concatenate([said_by(person, 2, take=index) for person in people.split()])
        corpus.clip(f"{index}.wav", samples=samples)
    corpus.table("clips.csv", f"file_name,{header}", [[f"{index}.wav", *row[1:]] for index, row in enumerate(rows)])
    return {"table": "clips.csv", "audio": None, "cut": None}


@pytest.mark.slow
def test_voices_name_their_clips_everywhere_and_changing_them_embeds_no_clip_again(show):
    assert computed(show.run(**show.keys()))["speaker"] == 6
    assert short_speakers(show) == ["1", "2", "3", "1", "1", "2"]
    assert len(set(speakers(show))) == 5
    assert "speaker_similarity" not in show.data()[0]
    assert show.data()[0]["speaker_embedding"].shape == (WIDTH,)

    collect_garbage(Store(show.store), keep=1)
    assert computed(plan(show.recipe(**show.keys("ann"))))["speaker_match"] == 6
    summary = show.run(**show.keys("ann"), loudness=-30)
    assert (computed(summary)["speaker"], computed(summary)["speaker_match"], summary["warnings"]) == (0, 6, [])
    assert short_speakers(show) == ["1", "ann", "3", "1", "1", "ann"]
    assert [round(clip["speaker_similarity"]) for clip in show.data()] == [0, 1, 0, 0, 0, 1]

    shutil.copy(show.root / "voices/cy.wav", show.root / "voices/ann.wav")  # The example changes, and not the recipe.
    assert computed(show.run(**show.keys("ann")))["speaker"] == 0
    assert short_speakers(show) == ["1", "2", "ann", "1", "ann", "2"]
    summary = show.run(**show.keys("ann"))
    assert (set(computed(summary).values()), summary["changed"]) == ({0}, False)


@pytest.mark.slow
def test_group_s_name_depends_on_its_recording_alone(show):
    show.run(**show.keys())
    before = speakers(show)
    first_id = show.data()[0]["id"]
    show.run(**show.keys(), filters={"where": {"id": {"none_of": first_id}}})
    assert speakers(show) == before[1:]

    show.clip("raw/0.wav", samples=talk(("ann", 0, 2)))
    (show.root / "raw/2.wav").rename(show.root / "raw/3.wav")
    assert computed(show.run(**show.keys()))["speaker"] == 1
    assert speakers(show)[1:] == before

    shutil.rmtree(show.store)
    show.run(**show.keys(), filters={"where": {"id": {"none_of": first_id}}})
    assert speakers(show)[1:] == before[1:]


@pytest.mark.slow
def test_speaker_that_the_user_gave_wins_and_a_stranger_stays_unnamed(show):
    rows = [("ann", "one", "Anna"), ("ann", "two", ""), ("cy", "three", ""), ("ann bob", "four", "")]
    summary = show.run(**show.keys("ann", "bob", source=table_source(show, "text,speaker", *rows)))
    assert speakers(show) == ["Anna", "ann", None, None]
    assert summary["warnings"] == ["Voices that match no clip: 1, such as bob."]

    (show.root / "raw/2.rttm").write_text(rttm(("guest", 0, 2.4), ("host", 2.6, 5)))
    show.run(**show.keys("ann"))
    assert short_speakers(show) == ["1", "ann", "3", "1", "guest", "host"]


@pytest.mark.slow
def test_filter_on_consistency_catches_a_second_voice_in_a_corpus_that_is_already_cut(show):
    source = table_source(show, "text", ("ann ann", "one"), ("ann bob", "two"))
    show.clip("0.wav", samples=said_by("ann", 0.8))  # This is too short to judge, and is kept.
    keys = show.keys(stages=DMEL, source=source)
    summary = show.run(**keys, filters={"where": {"voice_consistency": {"min": 0.4}}})
    assert (show.reasons(), computed(summary)) == ({2: "where"}, {"speaker": 2, "codec": 1})


@pytest.mark.slow
def test_name_serves_filters_before_encoding(show):
    keys = show.keys("ann", "bob", stages=DMEL) | {"filters": {"where": {"speaker": ["ann"]}}}
    measured = computed(plan(show.recipe(**keys, loudness=-23), measure=True))
    assert (measured["speaker"], measured["loudness"], measured["codec"]) == (6, 2, 2)
    summary = show.run(**keys)
    assert (speakers(show), summary["reasons"], computed(summary)["codec"]) == (["ann", "ann"], {"where": 4}, 2)

    code = (
        "import audiotok\naudiotok.register_filter('only')(lambda clip, name: None if clip['speaker'] == name else '')"
    )
    (show.root / "own.py").write_text(code)
    show.run(**keys | {"filters": {"only": "bob"}, "plugins": "own.py"})
    assert speakers(show) == ["bob", "bob"]


@pytest.mark.slow
def test_name_serves_held_out_groups_and_the_report(show):
    exports = [{"format": "report", "to": "report.html"}]
    show.run(**show.keys("ann", "bob", "cy"), held_out={"test": {"speaker": "cy"}}, exports=exports)
    assert [clip["speaker"] for clip in show.data(split="test")] == ["cy", "cy"]
    assert "<bdi>bob</bdi>" in (show.root / "report.html").read_text()

    keys = show.keys("ann", "bob", "cy", source={"columns": {"group": "speaker"}})
    show.run(**keys, splits={f"part{index}": 0.1 for index in range(10)}, filters={"where": {"group": ["ann", "cy"]}})
    assert [clip["group"] for clip in show.data()] == speakers(show) == ["ann", "cy", "cy", "ann"]
    speakers_and_splits = {(clip["speaker"], clip["split"]) for clip in show.data()}
    assert len(speakers_and_splits) == len(set(dict(speakers_and_splits).values())) == 2


@pytest.mark.slow
def test_name_is_the_lm_prefix_and_clips_with_none_are_counted(show):
    source = table_source(show, "text", ("ann", "one"), ("cy", "two"))
    tokenizer = save_small_tokenizer(show.root / "words")
    export = {"format": "lm", "to": "lm", "tokenizer": tokenizer}

    def run_with(speaker_format):
        keys = show.keys("ann", stages={"codec": {"model": "dmel", "codebooks": 2}}, source=source)
        summary = show.run(**keys, exports=[export | {"with_speaker": speaker_format}])
        return summary, [len(ids) for ids in pq.read_table(show.root / "lm/train-00000.parquet")["input_ids"]]

    summary, plain_lengths = run_with("{text}")
    assert "no_speaker" not in summary["exports"][0]
    summary, lengths = run_with("{speaker} {text}")
    assert (lengths[0] > plain_lengths[0], lengths[1]) == (True, plain_lengths[1])
    assert "; 1 with no speaker" in dict(summary_lines(summary))["lm"]
    assert summary["warnings"] == ["The lm export: clips with no speaker, whose text has no name before it: 1."]


@pytest.mark.slow
def test_row_s_reference_wins_over_the_voices_and_a_bad_one_rejects_its_row(show):
    show.clip("silence.wav", samples=np.zeros(16_000))
    (show.root / "junk.wav").write_text("junk")
    references = ["voices/bob.wav", " Voices\\Ann.wav", "", "1.wav", "gone.wav", "junk.wav", "silence.wav", "a\0b"]
    source = table_source(show, "text,Reference", *(("ann", "words", reference) for reference in references))
    gates = {"max_rejected": 1}

    def similarities():
        return [clip["speaker_similarity"] and round(clip["speaker_similarity"]) for clip in show.data()]

    assert computed(plan(show.recipe(**show.keys(source=source))))["speaker_match"] == 4
    show.run(**show.keys(source=source), gates=gates)
    assert similarities() == [0, 1, None, 1]
    assert show.reasons() == dict.fromkeys((5, 6, 7, 8), "bad_reference")
    assert "gone.wav" in show.data().rejects()["detail"][0]

    show.clip("voices/bob.wav", samples=said_by("ann", 1.6))
    assert computed(show.run(**show.keys(source=source), gates=gates)) == {"speaker": 0, "speaker_match": 1}
    assert similarities() == [1, 1, None, 1]
    show.run(**show.keys("cy", source=source), gates=gates)
    assert similarities() == [1, 1, 0, 1]

    show.run(**show.keys(source=source | {"columns": {"reference": False}}))
    assert (len(show.data()), "speaker_similarity" in show.data()[0]) == (8, False)


@pytest.mark.parametrize("place", ["archive", "table"])
@pytest.mark.slow
def test_reference_may_be_inside_an_archive_or_a_table(show, place):
    paths = [show.root / f"voices/{name}.wav" for name in ("ann", "bob")]
    if place == "archive":
        with zipfile.ZipFile(show.root / "audio.zip", "w") as archive:
            for path in paths:
                archive.write(path, path.name)
        show.table("clips.csv", "audio,text,prompt_wav", [["ann.wav", "a", "ann.wav"], ["bob.wav", "b", "ann.wav"]])
        source = {"table": "clips.csv", "audio": "audio.zip"}
    else:
        cells = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
        table = pa.table({"audio": cells, "text": ["a", "b"], "prompt_wav": [cells[0]] * 2})
        pq.write_table(table, show.root / "clips.parquet")
        source = {"table": "clips.parquet", "audio": None}
    show.run(**show.keys(source=source | {"cut": None, "columns": {"reference": "prompt_wav"}}))
    assert [round(clip["speaker_similarity"]) for clip in show.data()] == [1, 0]


@pytest.mark.slow
def test_pairs_are_mined_by_error_rate_and_similarity_to_each_row_s_reference(show, tiny_whisper):
    take = said_by("ann", 1.2)
    [said] = transcriber(tiny_whisper, "en").transcribe([[take]])
    takes = {"wrong-voice": said_by("bob", 1.2), "best": take}
    rows = [[show.clip(f"{name}.wav", samples=samples).name, said.text] for name, samples in takes.items()]
    show.table("takes.csv", "audio,prompt,reference", [[*row, "voices/ann.wav"] for row in rows])
    stages = show.keys(stages={"transcribe": {"model": tiny_whisper, "language": "en"}, **DMEL})["stages"]
    keys = {
        "sources": [],
        "stages": stages,
        "pairs": {"table": "takes.csv", "mine": {"by": ["cer", "speaker_similarity"]}},
    }

    def pairs():
        return [(pair["chosen"]["name"], pair["rejected"]["name"]) for pair in show.data()._version.rows("pairs")]

    show.run(**keys)
    assert pairs() == [("best.wav", "wrong-voice.wav")]
    show.table("takes.csv", "audio,prompt,reference", [[*row, "voices/bob.wav"] for row in rows])
    assert (
        computed(show.run(**keys | {"pairs": {"table": "takes.csv", "mine": {"by": "speaker_similarity"}}}))["speaker"]
        == 0
    )
    assert pairs() == [("wrong-voice.wav", "best.wav")]

    show.table("takes.csv", "audio,prompt", rows)
    with pytest.raises(AudiotokError, match="a column `reference`"):
        show.run(**keys)


@pytest.mark.parametrize(
    ("speaker", "message"),
    [
        ({"model": "gone.onnx"}, r"no model at .*gone.onnx.*download 3dspeaker.* from https://"),
        ({"model": "voices/gone/model.onnx"}, r"no model at .*voices/gone/model.onnx"),
        ({"model": "junk.onnx"}, r"junk.onnx.*download"),
        ({"model": "voices/ann.wav"}, r"is not an .onnx file.*download"),
        ({"model": "bare.onnx"}, r"its metadata has no usable framework.*download"),
        ({"model": "wide.onnx"}, r"gives the shape \(16,\), and its metadata says 99"),
        ({"voices": {"ann": "gone.wav"}}, r"The voice ann needs an audio file, and there is none at .*gone.wav"),
        ({"voices": {"ann": "junk.onnx"}}, "The voice ann has an unusable example"),
        ({"voices": {"ann": "short.wav"}}, "an example of under 1 s"),
        ({"voices": {"ann": "voices/ann.wav", "bob": "voices/ann.wav"}}, "ann and bob have the same audio"),
        ({"voices": {"ann": []}}, "at least 1 item"),
        ({"voices": {" ": "voices/ann.wav"}}, "at least 1 character"),
        ({"min_similarity": 0.7}, "`min_similarity` goes with `voices`"),
        ({"group_similarity": 0.7}, "`group_similarity` is for naming the clips of a source with `cut`"),
    ],
)
def test_bad_model_voice_or_setting_is_refused_before_any_work(corpus, tiny_embedder, speaker, message):
    corpus.captioned(1)
    corpus.clip("voices/ann.wav", 1.5)
    corpus.clip("short.wav", 0.5)
    (corpus.root / "junk.onnx").write_text("<html>Not found</html>")
    save_random_embedder(corpus.root / "bare.onnx")
    save_random_embedder(corpus.root / "wide.onnx", framework="wespeaker", output_dim=99)
    with pytest.raises(AudiotokError, match=message):
        corpus.run(stages={"speaker": {"model": tiny_embedder, **speaker}})
    assert not corpus.store.exists()


@pytest.mark.slow
def test_settings_with_nothing_to_act_on_are_reported(corpus, tiny_embedder):
    corpus.captioned(1)
    with pytest.raises(AudiotokError, match="a speaker_similarity needs"):
        corpus.run(stages={"speaker": {"model": tiny_embedder}}, filters={"where": {"speaker_similarity": {"min": 0}}})
    corpus.clip("short.wav", 2)
    summary = corpus.run(stages={"speaker": {"model": tiny_embedder, "voices": {"ann": "short.wav"}}})
    assert "The voice ann has a short example" in summary["warnings"][0]
    summary = corpus.run(sources=[{"table": "clips.csv", "columns": {"group": "speaker", "reference": "text"}}])
    assert summary["warnings"] == [
        "clips: columns.group is the speaker, but nothing gives its clips a speaker.",
        "columns.reference has no effect without `stages: {speaker: {}}`.",
    ]


@pytest.mark.slow
def test_second_speaker_stage_scores_and_only_the_first_names(show, tiny_embedder):
    other = {"kind": "speaker", "model": tiny_embedder, "voices": {"cy": ["voices/cy.wav", "raw/2.wav"]}}
    summary = show.run(**show.keys("ann", stages={"other": other}))
    assert short_speakers(show) == ["1", "ann", "3", "1", "1", "ann"]
    assert [clip["other_speaker_similarity"] > 0.8 for clip in show.data()] == [False, False, True, False, True, False]
    assert computed(summary)["speaker"] + computed(summary)["other"] == 6


@pytest.mark.slow
def test_plug_in_named_speaker_keeps_working(corpus, tiny_embedder):
    corpus.captioned(1)
    code = "import audiotok\naudiotok.register_stage('speaker')(lambda samples: {'voice_consistency': len(samples)})"
    (corpus.root / "own.py").write_text(code)
    corpus.run(plugins="own.py", stages={"speaker": {}}, filters={"where": {"voice_consistency": {"min": 1}}})
    assert corpus.data()[0]["voice_consistency"] == 4800
    corpus.run(stages={"speaker": {"model": tiny_embedder}})
    assert "speaker_embedding" in corpus.data()[0]


@pytest.mark.slow
def test_small_partitions_and_recomputing_give_the_same_dataset(show, monkeypatch):
    keys = show.keys("ann")
    keys["sources"].append({"audio": "voices"})
    show.run(**keys)
    expected = whole(show.store)
    monkeypatch.setattr("audiotok.ingest.partitions.MAX_AUDIO_BYTES", 1)
    summary = show.runner(show.recipe(**keys), recompute=["speaker", "cut"])
    assert (computed(summary)["cut_speakers"], computed(summary)["speaker_match"]) == (2, 9)
    assert whole(show.store) == expected


@pytest.mark.parametrize("has_cuda", [False, True])
def test_speaker_models_go_to_the_gpu_only_if_onnxruntime_can_use_it(show, monkeypatch, has_cuda):
    providers = ["CUDAExecutionProvider"] * has_cuda + ["CPUExecutionProvider"]
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: providers)
    monkeypatch.setattr(WorkerPool, "usable_gpus", lambda _: [0])
    pool = WorkerPool("cuda", 1)
    with Run(show.recipe(**show.keys(), device="cuda"), dry=True, workers=pool) as opened:
        models = [stage for stage in opened.config.all_stages if stage.has_model]
        assert [pool.is_on_gpu(PickledStage.from_stage(stage)) for stage in models] == [has_cuda] * 3
        assert any("install onnx-gpu" in warning for warning in opened.warnings()) != has_cuda


def test_flow_names_speakers_in_its_workers(show, server):
    show.run(**show.keys("ann", stages=DMEL), filters={"where": {"speaker": {"none_of": "ann"}}})
    assert short_speakers(show) == ["1", "3", "1", "1"]


@needs_data
def test_real_readers_are_named_from_one_example_and_strangers_are_not(corpus):
    model = real_embedder()
    sentences = trimmed_sentences(DATA / "speech", ("3005", "3080", "367", "533"))
    voices = {}
    for reader, (example, *others) in sentences.items():
        voices[reader] = Conversation(example, []).save(corpus.root / f"voices/{reader}.flac")
        for index, sentence in enumerate(others[:3]):
            corpus.clip(f"clips/{reader}-{index}.flac", samples=sentence)
    make_conversation({reader: own[4:5] for reader, own in sentences.items()}, 0, 2).save(
        corpus.root / "clips/two.flac"
    )
    stages = {"speaker": {"model": model, "voices": {reader: voices[reader] for reader in ("3005", "533")}}}
    corpus.run(sources=[{"audio": "clips"}], stages=stages, filters={"where": {"voice_consistency": {"min": 0.4}}})
    assert speakers(corpus) == ["3005"] * 3 + [None] * 6 + ["533"] * 3
