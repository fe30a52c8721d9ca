"""Mutate inputs that the tests make. Each must give a result or our own error, in bounded time and memory."""

import gzip
import io
import json
import os
import random
import signal
import time
import warnings
from collections import deque
from contextlib import contextmanager, suppress
from itertools import pairwise

import av
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from safetensors.torch import save

from audiotok import AudiotokError
from audiotok.audio.decode import decode
from audiotok.audio.references import AudioRef
from audiotok.errors import BadInput
from audiotok.ingest.edits.read_edits import Edit, read_edits
from audiotok.ingest.edits.save_edits import CellChange, save_changes
from audiotok.ingest.open_sources import open_reader
from audiotok.ingest.record_cache import get_or_read_records
from audiotok.io import files
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.codecs import find_codec
from audiotok.models.codecs.base import CodecSettings
from audiotok.models.speech.alignment.known_text import KnownText
from audiotok.models.speech.alignment.sentence_cuts import SentenceCutter
from audiotok.models.speech.error_rates import ErrorRates
from audiotok.models.speech.word_times import TimedWord
from audiotok.models.tensors import open_tensors
from audiotok.pipeline.recipe import load_recipe
from audiotok.recipe.pair_settings import PairTable, ReadyMadeTokenSettings
from audiotok.recipe.source_settings import CutSettings, Source
from audiotok.steps.cut.cut_guides import guides_as_json, spans_by_recording
from audiotok.steps.cut.cut_stages import CutAtPauses, CutBySubtitles, FindSpeech
from audiotok.steps.cut.turn_stages import ReadTurns
from audiotok.steps.probe.probe_stages import Digest, measure_audio
from audiotok.steps.probe.ready_made_tokens import ReadyMadeTokens
from audiotok.store.table_cache import TableCache
from tests.support import graphs, nemo
from tests.support.corpus import sound
from tests.support.file_contents import Pipe, tar, zipped
from tests.support.manifests import CUT
from tests.support.memory import memory_growth
from tests.support.speaker_graphs import rttm
from tests.support.subtitle_text import ASS, in_turn

pytestmark = pytest.mark.slow

INPUTS = 60 * int(os.environ.get("AUDIOTOK_TEST_SEEDS", 1))  # of each kind
MAX_SECONDS, MAX_BYTES = 20, 2 << 30
PIECES = [
    *(b"\0", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0" * 8, b'"', b",", b"\n", b"[" * 99, b"{", b": ", b"-", b"9" * 30),
    *(b"1e999", b"null", b"NaN", b"\\ud800", b"\\u0000", b"&a ", b"*a", b"!!set ", b"[]", b"0"),
]


def mutated(content, chance):
    """Return the content with a few random changes, most of them in its header and footer."""
    for _ in range(chance.choice([1, 1, 2, 4])):
        size = len(content) or 1
        at = (
            chance.choice([chance.randrange(size), chance.randrange(200) % size, -1 - chance.randrange(400) % size])
            % size
        )
        piece = chance.choice(
            [*PIECES, chance.randbytes(1), chance.randbytes(1), content[chance.randrange(size) :][:30]]
        )
        before, after = content[:at], content[at:]
        kinds = [before + piece + after[len(piece) :]] * 4 + [before + piece + after, before + after[9:], before]
        content = chance.choice(kinds)
    return content


@contextmanager
def bounded(max_bytes=MAX_BYTES):
    """Fail the test if the block takes too long or too much memory."""

    def overdue(*_):
        pytest.fail(f"took over {MAX_SECONDS} s")

    usual = signal.signal(signal.SIGALRM, overdue)
    signal.alarm(MAX_SECONDS)
    try:
        with memory_growth() as growth, warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, usual)
    assert growth.bytes < max_bytes, "took too much memory"


def test_memory_bound_fails_for_work_that_stays_below_an_earlier_peak():
    def hold(megabytes):
        np.ones(megabytes << 20, np.uint8)
        time.sleep(0.1)

    hold(300)
    with pytest.raises(AssertionError, match="too much memory"), bounded(max_bytes=100 << 20):
        hold(200)
    with bounded(max_bytes=100 << 20):
        hold(1)


def fuzz(path, content, parse):
    path.write_bytes(content)
    parse(str(path))
    for seed in range(INPUTS):
        path.write_bytes(mutated(content, random.Random(seed)))
        with bounded(), suppress(AudiotokError):
            parse(str(path))


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


ROWS = [{"path": "a.wav", "text": 'a "b", é', "start": 0.5, "end": 2, "chosen": "a", "rejected": "b"}] * 3


def workbook(file):
    book = openpyxl.Workbook()
    for row in (ROWS[0], *(it.values() for it in ROWS)):
        book.active.append(list(row))
    book.save(file)


def arrow(file):
    with pa.ipc.new_stream(file, (table := pa.Table.from_pylist(ROWS)).schema) as writer:
        writer.write_table(table)


TABLES = {
    "a.csv": b"path,text,start,end,chosen,rejected\n" + b'a.wav,"a ""b"",\nc",0.5,0:02,a,b\n' * 3,
    "a.json": json.dumps(ROWS).encode(),
    "a.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "a.parquet": saved(lambda file: pq.write_table(pa.Table.from_pylist(ROWS), file)),
    "a.arrow": saved(arrow),
    "a.xlsx": saved(workbook),
    "a.csv.gz": gzip.compress(b"path,text,chosen,rejected\na.wav,x,a,b\n"),
    "a.zip": zipped({"metadata.csv": "path,text,chosen,rejected\na.wav,x,a,b\n", "a.wav": "x"}),
}
MEMBERS = {"é.wav": b"x" * 30, "é.json": json.dumps(ROWS[0]).encode(), "b.txt": b"b", "b.wav": b"y"}
CLIP_TABLES = {
    "lj.txt": b"LJ001-0001|Mr. X|Mister X\n" * 3,
    "a.list": b'a.wav|anna|EN|"One ""b"" c"\nb.wav|ben|EN|Two words\n',
    "times.csv": b"path,a,b,channel\nx,0,1.5,0\nx,1.5,2,1\n",
    "a.tar": tar(MEMBERS).rstrip(b"\0") + bytes(1023),
    "a.tgz": tar(MEMBERS, "w:gz"),
    "cuts.jsonl": json.dumps(CUT).encode(),
    "wav.scp": b"a a.wav\nb sox 'b b.wav' -t wav - remix 1 |\n",
}


@pytest.mark.parametrize("name", TABLES | CLIP_TABLES)
def test_tables(tmp_path, name):
    def read(path):
        for kind in (Source, PairTable)[: 1 if name in CLIP_TABLES else 2]:
            reader = open_reader("fuzzed", kind(table=path))
            for piece in reader.chunks():
                get_or_read_records(reader, piece, TableCache(str(tmp_path)), recompute=True)

    fuzz(tmp_path / name, (TABLES | CLIP_TABLES)[name], read)


@pytest.mark.parametrize("name", ["a.zip", "piped.zip", "a.tar"])
def test_archives(tmp_path, name):
    def read(path):
        records = (it for it in open_reader("fuzzed", Source(audio=path)).records() if not it.reason)
        deque(Digest().process([AudioRef(path, files.stat(path), it.cell) for it in records]))

    fuzz(
        tmp_path / name,
        {"a.zip": zipped(MEMBERS), "piped.zip": zipped(MEMBERS, file=Pipe)[:-30]}.get(name, CLIP_TABLES["a.tar"]),
        read,
    )


SUBTITLES = {
    "a.vtt": b"1\n00:01,000 --> 00:02,500\n<i>a</i>\n\n2\n0:00:02.5 --> 0:00:09.000 x\na\nb<00:03.000> &amp;\n\nNOTE\n",
    "a.srt": in_turn("ANN (softly): a [b]", "- c\n- d", "<v Bob>e", ">> <u>f</u> g", "f <u>g</u>", "f g h").encode(),
    "a.ass": ASS.encode(),
}


@pytest.mark.parametrize("name", SUBTITLES)
def test_subtitles(tmp_path, name):
    def read(path):
        reference = AudioRef(path, files.stat(path), end_s=20)
        [outcome] = CutBySubtitles(CutSettings(), "utf-8").process([(reference, None)])
        assert isinstance(outcome, BadInput) or isinstance(json.loads(outcome["cuts"]), list)

    fuzz(tmp_path / name, SUBTITLES[name], read)


def test_rttm(tmp_path):
    speech = (np.array([[0, 60_000], [62_000, 300_000]]), np.full(700, 50, np.uint8))
    find_speech = FindSpeech()

    def cut(path):
        [outcome] = ReadTurns(find_speech, "utf-8").process([(*speech, AudioRef(path, files.stat(path)), "talk.rttm")])
        if not isinstance(outcome, BadInput):
            guides = guides_as_json(outcome["turns"], [], 20)
            [result] = CutAtPauses(CutSettings(max_seconds=5), find_speech).process([(*speech, guides)])
            times = [time for start, end, *_ in json.loads(result["cuts"]) for time in (start, end)]
            assert times == sorted(times)

    fuzz(tmp_path / "talk.rttm", rttm(("ann", 0.5, 4), ("bob", 3.5, 12), ("ann", 14, 30)).encode(), cut)


def test_edits(tmp_path):
    def read_and_change(path):
        before = read_edits(path).by_id
        spans_by_recording(before)
        save_changes(path, [CellChange("new", "text", None, "words")])
        assert read_edits(path).by_id == before | {"new": Edit(text="words")}

    rows = ["id,action,text,speaker,note", "a.wav@1.5-3.0,drop,,,hum", 'b.wav,keep,"Yes, ""Zoë""\nsaid",\'007,']
    fuzz(tmp_path / "edits.csv", "\r\n".join(rows).encode(), read_and_change)


def test_known_texts(tmp_path):
    text = "CHAPTER 1\n\n'It was Mr. Lee\u2019s _boat_[2]—all 25 feet of it,' she\nsaid. 今天。 An over-\nture!"
    heard = "it was mister lee's boat all twenty five feet of it she said something else an overture"
    words = [TimedWord(f" {word}", 300 * index + 100, 300 * index + 150) for index, word in enumerate(heard.split())]
    speech = (np.array([[0, 60_000], [62_000, 90_000]]), np.full(200, 50, np.uint8))

    def align(path):
        with open(path, encoding="utf-8", errors="replace") as file:
            known_text = KnownText(file.read(), "en")
        if known_text.word_count:
            segments, _ = SentenceCutter(words, "en", speech, (500, 3000), has_text=True).segments_of_text(known_text)
            assert all(segment.reason or segment.text for segment in segments)
            assert all(left.start <= left.end <= right.start for left, right in pairwise(segments))

    fuzz(tmp_path / "a.txt", text.encode(), align)


@pytest.mark.parametrize("language", ["en", "fr", "zh", "bn"])
def test_captions_that_are_scored(tmp_path, language):
    rates = ErrorRates({})
    caption = "<i>Le 1er</i> [rire] a<b et c>d: -1 234,50 l'an 1984, 第3章 ১২"

    def score(path):
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read()
        assert min(rates.cer_and_wer(text, caption, language)) >= 0
        assert rates.cer_and_wer(text, text, language) == (0, 0)

    fuzz(tmp_path / "a.txt", caption.encode(), score)


def container(format, codec):
    def write(file):
        with av.open(file, "w", format) as output:
            stream = output.add_stream(codec, 48_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(sound("a", 0.3, 48_000)[None], "flt", "mono")
            frame.rate = 48_000
            for packet in (*stream.encode(frame), *stream.encode()):
                output.mux(packet)

    return write


@pytest.mark.parametrize("format", ["WAV", "AIFF", "FLAC", "OGG", "MP3", "mp4 aac", "webm libopus"])
def test_audio(tmp_path, format):
    plain = lambda file: soundfile.write(file, sound("a", 0.3), 16_000, format=format)  # noqa: E731
    write = container(*format.split()) if " " in format else plain
    fuzz(tmp_path / "a", saved(write), lambda path: measure_audio(decode(path)))


@pytest.mark.parametrize(
    "name", ["a.nemo", "gzipped.nemo", "a.safetensors", "pytorch_model.bin", "a.onnx", "config.json"]
)
def test_models(tmp_path, name):
    tensors = {"a": torch.ones(2, 3), "b": torch.zeros(4, dtype=torch.bfloat16)}
    config = json.dumps({"model_type": "mimi", "sampling_rate": 24_000, "upsampling_ratios": [8, 6, 5, 4]}).encode()
    if name.endswith(".nemo"):
        mode = "w:gz" if "gz" in name else "w"
        content = nemo.write_archive(tmp_path / name, nemo.seeded_nano()[1], tensors, mode).read_bytes().rstrip(b"\0")
        content += bytes(1024 * (mode == "w") + 4)
    elif name == "a.onnx":
        content = graphs.save_graph(tmp_path / name).read_bytes()
    else:
        (tmp_path / "config.json").write_bytes(config)
        (tmp_path / "pytorch_model.bin").write_bytes(pickled := saved(lambda file: torch.save(tensors, file)))
        content = {"a.safetensors": save(tensors), "pytorch_model.bin": pickled, "config.json": config}[name]

    def read(path):
        model = str(tmp_path) if name == "config.json" else path
        for tensor in open_tensors(find_checkpoint(model).paths()).values():
            tensor.read()
        if name != "a.onnx":  # running a graph is onnxruntime's affair
            assert find_codec(CodecSettings(model=model)).geometry.frame_rate_hz > 0

    fuzz(tmp_path / name, content, read)


@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
def test_ready_made_tokens(tmp_path, write):
    stage = ReadyMadeTokens(ReadyMadeTokenSettings(frame_rate=25, codebook_sizes=[9, 9]))
    content = saved(lambda file: write(file, np.ones((5, 2), int)))
    fuzz(tmp_path / "a", content, lambda path: deque(stage.process([AudioRef(path, files.stat(path))])))


RECIPE = b"""
store: store
sources:
  - &a {table: a.csv, columns: {text: [a, b]}, constants: {lang: en}, encoding: utf-8}
splits: {train: 0.9, val: 0.1}
filters: {min_seconds: 0.5, where: {lang: [en], n: {min: 2}}, drop_short: {under_seconds: 2, share: 0.5}}
stages:
  mel: {x_res: 8}
  mimi: {kind: codec, model: dmel, codebooks: 8}
pairs: {table: v.csv, mine: {by: n}}
exports: [{format: dpo, to: out}]
"""


def test_recipe(tmp_path):
    fuzz(tmp_path / "recipe.yaml", RECIPE, load_recipe)


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 5000 + "]" * 5000,
        "store: &a [*a]",
        "a0: &a0 [1, 1]\n" + "".join(f"a{at + 1}: &a{at + 1} [{', '.join([f'*a{at}'] * 9)}]\n" for at in range(20)),
    ],
    ids=["deep", "endless", "wide"],
)
def test_recipe_that_stands_for_too_much_is_refused(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text)
    with bounded(), pytest.raises(AudiotokError, match=r"past the limit|not valid YAML"):
        load_recipe(tmp_path / "recipe.yaml")
