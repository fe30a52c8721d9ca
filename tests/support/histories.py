"""Play a seeded history of edits and faults against one store, and hold it to a clean run after each step."""

import errno
import itertools
import random
import re
import shutil
from contextlib import contextmanager, suppress
from unittest.mock import patch

import audiotok
from audiotok import AudiotokError
from audiotok.ingest.edits.read_edits import Edit, read_edits
from audiotok.ingest.edits.save_edits import CellChange, save_changes
from audiotok.io import files
from audiotok.outputs.exports.output_folder import ForeignFileError
from audiotok.outputs.report.page import render_report
from audiotok.pipeline import direct
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.history import roll_back
from audiotok.store.verify import verify_store
from audiotok.store.versions import Store
from tests.support.corpus import computed, contents, run, sound, voice, whole
from tests.support.speaker_graphs import rttm, said_by, save_embedder, save_segmenter, talk
from tests.support.transcription import transcriber
from tests.support.vocabularies import save_small_tokenizer

CHOICES = {
    "stages": [
        {"codec": {"model": "dmel", "codebooks": 4}},
        {"codec": {"model": "dmel", "codebooks": 2}, "mel": {"x_res": 4, "y_res": 8}},
        {"codec": {"model": "dmel", "codebooks": 6}},
    ],
    "filters": [
        {},
        {"min_seconds": 0.12},
        {"own": 2},
        {"where": {"id": {"none_of": "raw/talk0.wav@0.0-0.5"}}},
        {"where": {"speaker": {"none_of": "host"}}},
    ],
    "voices": [{}, {"host": "voices/host.wav"}, {"host": "voices/host.wav", "guest": "voices/guest.wav"}],
    "duplicates": ["keep", "drop"],
    "splits": [{"train": 1}, {"train": 0.5, "val": 0.5}],
    "select": [None, {"max_minutes": 0.04}, {"best_by": "seconds", "max_minutes_per": {"source": {"clips": 0.01}}}],
    "layout": ["folder", "webdataset", "ljspeech", "piper"],
    "sharing": [{}, {"embed_audio": True}, {"embed_audio": True, "rows_per_file": 3, "card": {"license": "mit"}}],
}
SOURCES = [{"table": "clips.csv"}, {"audio": "raw", "cut": {"min_seconds": 0.3, "max_seconds": 1}}]
CALL = (("ann", 0, 1), ("bob", 1.2, 2.4), ("ann", 2.1, 3.2))
EDITS = [("action", ["drop", "keep", None]), ("text", ["=corrected", None]), ("speaker", ["host", "dee"])]
EXPORTS = ("jsonl", "audio", "lm", "parquet")
FOREIGN = (
    *("out/jsonl/mine.txt", "out/jsonl/train/mine.jsonl.gz", "out/audio/train/mine.wav", "out/lm/tokenizer/mine.json"),
    *("store/cache/mine.parquet", "store/tables/mine.txt"),
)
PLUGIN = """
import audiotok
COLUMN, STEP = "duration", {step}

@audiotok.register_stage("size")
def size(samples):
    return {{COLUMN: len(samples) // STEP}}

audiotok.register_filter("own")(lambda clip, divisor: None if (clip.get(COLUMN) or 0) % divisor == 0 else "odd")
"""


class Killed(BaseException):
    pass


@contextmanager
def failing(name, nth, fault):
    """Make one call of a function of `files` raise. After a `Killed`, every call raises, as if the process had died."""
    calls, usual = itertools.count(), {it: getattr(files, it) for it in ("place", "remove", "reading")}
    state = {"dead": False}

    def stand_in(own):
        def call(*arguments, **options):
            if state["dead"] or (own == name and next(calls) == nth):
                state["dead"] = isinstance(fault, Killed)
                raise fault
            return usual[own](*arguments, **options)

        return call

    with patch.multiple(files, **{it: stand_in(it) for it in usual}):
        yield


class History:
    def __init__(self, corpus, whisper, seed):
        self.whisper = whisper
        self.corpus, self.chance = corpus, random.Random(seed)
        self.rows, self.names = {}, (f"{at}.wav" for at in itertools.count())
        self.keys = {key: self.chance.choice(choices) for key, choices in CHOICES.items()}
        self.versions = {}  # each number's digest, which must never change
        self.report = b""  # the previous step's page, whose audio the next page reuses
        corpus.clip("anchor.wav", 0.2)
        corpus.clip("raw/anchor.wav", 1)
        (corpus.root / "raw/anchor.srt").write_text("1\n00:00:00,000 --> 00:00:00,900\nalways\n")
        corpus.clip("books/book.wav", samples=voice("book", 1))
        [said] = transcriber(whisper, "en").transcribe([[audiotok.read_audio(corpus.root / "books/book.wav")[0]]])
        self.texts = [
            f"{said.text}.",
            f"A preface that nobody reads.\n\n{said.text.upper()}!",
            "Other words.",
            "",
            None,
        ]
        (corpus.root / "books/book.txt").write_text(self.texts[0])
        corpus.clip("calls/call.wav", samples=talk(*CALL))
        corpus.clip("voices/guest.wav", samples=said_by("cy", 1))
        self.edit_speakers()
        self.segmenter = save_segmenter(corpus.root / "segmenter.onnx")
        self.embedder = save_embedder(corpus.root / "embedder.onnx")
        (corpus.root / "own.py").write_text(PLUGIN.format(step=100))
        self.tokenizer = save_small_tokenizer(corpus.root / "words")
        for name in FOREIGN:
            (corpus.root / name).parent.mkdir(parents=True, exist_ok=True)
            (corpus.root / name).write_text("mine")
        for _ in range(3):
            self.add()
            self.add_recording()

    def add(self):
        self.rows[name := next(self.names)] = f"caption {self.chance.random()}"
        self.record(name)

    def record(self, name):
        """Write one of only seven sounds, so that some clips are copies. One of the seven is silent."""
        which = self.chance.randrange(7)
        self.corpus.clip(name, samples=sound(which, 0.1 + which / 100) * bool(which))

    def some_name(self):
        if not self.rows:
            self.add()
        return self.chance.choice(list(self.rows))

    def edit(self):
        self.record(self.some_name())

    def recaption(self):
        self.rows[self.some_name()] = self.chance.choice(["", "other words"])

    def rename(self):
        old, new = self.some_name(), next(self.names)
        self.rows[new] = self.rows.pop(old)
        with suppress(FileNotFoundError):
            (self.corpus.root / old).rename(self.corpus.root / new)

    def delete(self):
        (self.corpus.root / (name := self.some_name())).unlink(missing_ok=True)
        if self.chance.random() < 0.5:
            del self.rows[name]

    def add_recording(self):
        """Add a recording whose subtitles leave stretches that are too short or past its end. One in four is junk."""
        path = self.corpus.clip(f"raw/talk{self.chance.randrange(3)}.wav", samples=sound(self.chance.randrange(2), 2.5))
        if self.chance.random() < 0.25:
            path.write_bytes(b"not sound")
        spans = sorted(self.chance.sample([(0, 500), (600, 1400), (1900, 1950), (2400, 2900), (3000, 3500)], 3))
        times = [[f"00:00:{ms // 1000:02},{ms % 1000:03}" for ms in span] for span in spans]
        cues = (f"{number}\n{start} --> {end}\nline {start}\n\n" for number, (start, end) in enumerate(times))
        text = "".join(cues)
        if spans[0][0] > 0:  # Some subtitles also name a speaker, and end with a bad cue.
            text = text.replace("line", "ANN: line", 1) + "3\n00:00:02,000 --> 00:00:01,000\nbackwards\n"
        path.with_suffix(".srt").write_text(text)

    def edit_text(self):
        """Give the book a text that fits it, one that does not, an empty one, or none."""
        text = self.chance.choice(self.texts)
        (self.corpus.root / "books/book.txt").unlink(missing_ok=True)
        if text is not None:
            (self.corpus.root / "books/book.txt").write_text(text)

    def edit_speakers(self):
        """Record the host's example, which is also a reference. Give the call a good RTTM file, a bad one, or none."""
        self.corpus.clip("voices/host.wav", samples=said_by(self.chance.choice(["ann", "bob"]), 1))
        path = self.corpus.root / "calls/call.rttm"
        path.unlink(missing_ok=True)
        if text := self.chance.choice([rttm(*CALL), rttm(*CALL[:1]), "not turns", None, None]):
            path.write_text(text)

    def review(self):
        """Drop, keep or correct some clips that are published, a span that no cut gave, and a clip of the table."""
        self.run()
        path = str(self.corpus.root / "edits.csv")
        published = [clip["id"] for clip in self.corpus.data() if "anchor" not in clip["id"]]
        others = ["raw/talk0.wav@0.25-1.0", f"clips/{self.some_name()}"]
        for clip_id in [*self.chance.sample(published, min(3, len(published))), *others]:
            field, values = self.chance.choice(EDITS)
            old = getattr(read_edits(path).by_id.get(clip_id, Edit()), field)
            save_changes(path, [CellChange(clip_id, field, old, self.chance.choice(values))])

    def edit_plugin(self):
        """A changed constant is a warning, until its stage is computed again."""
        self.run(recompute=["size"])  # since damage may have cost the record of the old code
        before = (self.corpus.root / "own.py").read_text()
        sources = [source for step in (100, 160, 250) if (source := PLUGIN.format(step=step)) != before]
        (self.corpus.root / "own.py").write_text(self.chance.choice(sources))
        assert any("uses STEP" in warning for warning in self.run()["warnings"])
        self.run(recompute=["size"])

    def edit_export(self):
        """An edit that keeps a file's size must survive the next run, whether or not that run fails on it."""
        exported = sorted(self.exported("out"))
        path = self.corpus.root / "out" / self.chance.choice(exported)
        path.write_bytes(edited := path.read_bytes()[:-1] + b"\x01")
        self.add()
        self.change_recipe()
        with suppress(ForeignFileError):
            self.run()
        assert path.read_bytes() == edited
        path.unlink()

    def change_recipe(self):
        key = self.chance.choice(list(CHOICES))
        self.keys[key] = self.chance.choice(CHOICES[key])

    def kill(self):
        self.add()
        with suppress(Killed), failing("place", self.chance.randrange(60), Killed()):
            self.run()
        shutil.rmtree(self.corpus.store / "leases", ignore_errors=True)  # as its process lives on
        assert verify_store(Store(self.corpus.store), self.corpus.data().version)["problems"] == []

    def split_the_work(self):
        """Compute in parts, of which one may be lost. If none is, the run that publishes has nothing to compute."""
        self.add()
        self.add_recording()
        self.chance.choice([self.change_recipe, self.edit_speakers, self.edit_text])()
        current = self.corpus.data().version
        self.run(only=[self.chance.choice(["cpu", "gpu", "probe", "cut", "speaker", "size", "codec"])])
        count = self.chance.choice([2, 3])
        lost = self.chance.choice([None, None, 0])
        for index in set(range(count)) - {lost}:
            self.run(shard=f"{index}/{count}")
        assert self.corpus.data().version == current
        summary = self.run()
        assert lost is not None or not any([*computed(summary).values(), *summary["files"].values()])
        return True

    def stumble(self):
        self.add()
        with suppress(OSError), failing("reading", self.chance.randrange(80), OSError(errno.EIO, "Input/output error")):
            self.run()

    def race(self):
        """A run that reads later overtakes this one just before it publishes."""
        publish = direct.publish_version

        def overtaken(*arguments):
            with patch.object(direct, "publish_version", publish):
                self.chance.choice([self.add, self.delete, self.recaption])()
                self.run()
            return publish(*arguments)

        self.add()
        with patch.object(direct, "publish_version", overtaken):
            self.run()
        return True  # no further run may be needed

    def damage(self):
        ours = sorted(it for it in self.corpus.store.rglob("*.*") if it.is_file() and "mine" not in it.name)
        for path in self.chance.sample(ours, min(3, len(ours))):
            content = path.read_bytes()
            at = self.chance.randrange(len(content) or 1)
            how = self.chance.choice(["cut", "flip", "delete"])
            flipped = bytes(it ^ 4 for it in content[at : at + 1]) + content[at + 1 :]
            path.write_bytes(content[:at] + (flipped if how == "flip" else b""))
            if how == "delete" and path.parent.name != "taken":
                path.unlink()

    def gc(self):
        with suppress(AudiotokError):  # it refuses a store that is damaged
            self.check_foreign_files(
                lambda: collect_garbage(Store(self.corpus.store), self.chance.choice([None, 1, 2]))
            )

    def roll_back(self):
        store = Store(self.corpus.store)
        whole_ones = [
            it for it in store.numbers() if store.version_if_intact(it) and not verify_store(store, it)["problems"]
        ]
        if whole_ones:
            number = self.chance.choice(whole_ones)
            roll_back(store, number)
            assert self.run(override_gates=False)["held"]
            assert [it["id"] for it in self.corpus.data()] == [it["id"] for it in self.corpus.data(version=number)]

    STEPS = (
        *(add, edit, recaption, rename, delete, add_recording, edit_text, edit_speakers, edit_plugin, edit_export),
        *(review, change_recipe, kill, split_the_work, stumble, race, damage, gc, roll_back),
    )

    def run(self, store="store", out="out", override_gates=True, recompute=(), **part):
        rows = [["anchor.wav", "always", "voices/host.wav"], *([*row, ""] for row in self.rows.items())]
        self.corpus.table("clips.csv", "file_name,text,reference", rows)
        keys = dict(self.keys)
        keys["stages"] = keys["stages"] | {
            "size": {},
            "speaker": {"model": self.embedder, "voices": keys.pop("voices")},
        }
        options = {"audio": {"layout": keys.pop("layout")}, "lm": {"tokenizer": self.tokenizer}}
        options["jsonl"] = {"select": keys.pop("select")}
        options["parquet"] = keys.pop("sharing")
        exports = [{"format": name, "to": f"{out}/{name}", **options[name]} for name in EXPORTS]
        keys["edits"] = "edits.csv"
        book_cut = {"text": True, "min_seconds": 0.3, "model": self.whisper, "language": "en"}
        call_cut = {"speakers": True, "min_seconds": 0.3, "segmentation_model": self.segmenter}
        sources = [*SOURCES, {"audio": "books", "cut": book_cut}, {"audio": "calls", "cut": call_cut}]
        recipe = self.corpus.recipe(store=store, sources=sources, plugins="own.py", exports=exports, **keys)
        return run(recipe, override_gates=override_gates and not part, recompute=recompute, **part)

    def exported(self, out):
        """Return the exports' own files, but for those that name the version's number."""
        found = contents(self.corpus.root / out)
        return {
            name: found[name]
            for name in found
            if not re.search(r"mine|layout.json|(lm|parquet)/README|\.audiotok-", name)
        }

    def check_foreign_files(self, action):
        def foreign():
            found = contents(self.corpus.root)
            return {
                name: it
                for name, it in found.items()
                if "mine" in name or re.fullmatch(r"((raw|books|calls|voices)/)?[^/]+\.(wav|srt|txt|rttm)", name)
            }

        before = foreign()
        action()
        assert foreign() == before
        assert sum(content == b"mine" for content in before.values()) == len(FOREIGN)

    def play(self, step):
        if not step(self):
            self.check_foreign_files(self.run)
        root, store = self.corpus.root, Store(self.corpus.store)
        for name in ("clean", "clean-out"):
            shutil.rmtree(root / name, ignore_errors=True)
        self.run("clean", "clean-out")
        assert whole(self.corpus.store) == whole(root / "clean")
        edits = read_edits(str(root / "edits.csv")).by_id
        for clip in self.corpus.data():
            edit = edits.get(clip["id"], Edit())
            assert edit.action != "drop"
            assert edit.text is None or clip["captions"] == [edit.text]
            assert edit.speaker in (None, clip["speaker"])
        assert self.exported("out") == self.exported("clean-out")
        self.report = render_report(store.version(), earlier_page=self.report)
        assert self.report == render_report(store.version())
        assert verify_store(store, audiotok.open_dataset(store.uri).version)["problems"] == []
        for version in filter(None, map(store.version_if_intact, store.numbers())):
            assert self.versions.setdefault(version.number, version.manifest["digest"]) == version.manifest["digest"]


def play(corpus, whisper, seed, rounds=1):
    """Play a history in which each round has every step once, in an order of its own."""
    history = History(corpus, whisper, seed)
    history.play(History.add)
    for _ in range(rounds):
        for step in history.chance.sample(History.STEPS, len(History.STEPS)):
            history.play(step)
