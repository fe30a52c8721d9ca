"""Measure how far captions can be trusted: those from a known text, cuts at sentences, and Whisper's confidence.

Usage: python -m benchmarks.captions SPEECH SONNET [--only text sonnet sentences confidence long] [--tuning]

SPEECH has a metadata.csv of LibriSpeech, LJSpeech and Common Voice clips. SONNET has sonnet001.mp3 and sonnet001.srt.
Half of LibriSpeech's readers were used to choose audiotok's thresholds. They are left out, unless `--tuning` is given,
which uses only them.
"""

import argparse
import random
import shutil
import tempfile
import time
import tracemalloc
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import audiotok
from audiotok.models.speech.alignment.known_text import KnownText
from audiotok.models.speech.alignment.read_sentences import align_text
from audiotok.pipeline.direct import run_directly
from tests.support.audiobooks import RATE_HZ, Audiobook, Sentence, make_audiobook, sentences_by_reader, sonnet_lines

TUNING_READERS = ("1688", "1998", "2033", "2414", "2609")
MAX_SENTENCE_SECONDS = 19  # A longer one is split, and then no record shows which of its words each clip has.
# These LibriSpeech clips hold several sentences. The list is model-labelled, from their transcripts.
SEVERAL_SENTENCES = (
    *("1688-142285-0000", "2033-164914-0003", "2033-164914-0008", "2414-128291-0001", "2414-128291-0008"),
    *("2609-156975-0001", "2609-156975-0002", "2609-156975-0004", "3005-163389-0001", "3005-163389-0003"),
    *("3331-159605-0005", "3331-159605-0006", "367-130732-0001", "367-130732-0005"),
)
WORDS_PER_HOUR = 10_000


class Benchmark:
    """The corpora, and one store that all the measurements share, so Whisper transcribes a recording once."""

    def __init__(self, args: argparse.Namespace, root: Path) -> None:
        self._args = args
        self._root = root
        self._all_sentences = sentences_by_reader(args.speech)
        self._readers = [reader for reader in self._all_sentences if (reader in TUNING_READERS) == args.tuning]
        self._books = {reader: self._make_book(reader) for reader in self._readers}
        for reader, book in self._books.items():
            book.save(root / f"books/{reader}.flac")

    def _short_sentences(self, reader: str) -> list[Sentence]:
        max_samples = MAX_SENTENCE_SECONDS * RATE_HZ
        return [sentence for sentence in self._all_sentences[reader] if len(sentence.samples) <= max_samples]

    def _make_book(self, reader: str) -> Audiobook:
        """Make one reader's audiobook. The next reader supplies its introduction and its unread paragraph."""
        other = self._short_sentences(self._readers[(self._readers.index(reader) + 1) % len(self._readers)])
        return make_audiobook(self._short_sentences(reader), introduction=other[:1], unread=other[1:4])

    def _run(self, source: dict[str, Any], **stages: Any) -> list[Any]:
        """Return the clips that a run publishes."""
        store = self._root / "store"
        run_directly({"store": store, "sources": [source], "stages": stages}, override_gates=True)
        return list(audiotok.open_dataset(store))

    def _cut(self, folder: str, **cut: Any) -> list[Any]:
        whisper = {"model": self._args.model, "language": "en"} if cut else {}
        return self._run({"audio": self._root / folder, "cut": cut | whisper})

    def _book_of(self, clip: Any) -> Audiobook:
        return self._books[Path(clip["audio"]).stem]

    def text(self) -> None:
        clips = self._cut("books", text=True)
        inexact = [clip for clip in clips if not self._book_of(clip).is_exact(clip)]
        for clip in inexact:
            print(f"  Not exact: {clip['id']}: {clip['captions']} for {self._book_of(clip).spoken_in(clip)}")
        read = [utterance for book in self._books.values() for utterance in book.utterances if utterance.is_in_text]
        read_words = sum(len(utterance.text.split()) for utterance in read)
        kept_words = sum(len(clip["captions"][0].split()) for clip in clips)
        print(
            f"Known text, {len(read)} sentences: {len(clips) - len(inexact)} of {len(clips)} captions are exact. "
            f"They have {kept_words} of the {read_words} words that were read, {kept_words / read_words:.1%}."
        )

    def sonnet(self) -> None:
        lines = sonnet_lines(self._args.sonnet)
        (self._root / "sonnet").mkdir(exist_ok=True)
        shutil.copyfile(self._args.sonnet / "sonnet001.mp3", self._root / "sonnet/sonnet001.mp3")
        (self._root / "sonnet/sonnet001.txt").write_text("\n".join(text for text, _, _ in lines))
        clips = self._cut("sonnet", text=True)
        exact_count = 0
        kept_count = 0
        for clip in clips:
            spoken = [text for text, start, end in lines if clip["start_s"] < (start + end) / 2 < clip["end_s"]]
            exact_count += clip["captions"] == [" ".join(spoken)]
            kept_count += len(spoken)
        print(
            f"Sonnet: {exact_count} of {len(clips)} captions are exact. They have {kept_count} of {len(lines)} lines."
        )

    def sentences(self) -> None:
        """Count the cuts that fall between two sentences of a book. A cut is where one clip follows another."""
        for label, cut in (("At pauses", {}), ("At sentences", {"sentences": True})):
            places: Counter[str] = Counter()
            for clip, next_clip in pairwise(self._cut("books", **cut)):
                if clip["audio"] == next_clip["audio"]:
                    places[self._place_of_cut(self._book_of(clip), clip["end_s"], next_clip["start_s"])] += 1
            known_count = places["between"] + places["inside"]
            print(
                f"{label}: {places['between']} of {known_count} cuts are between sentences, "
                f"{places['between'] / known_count:.0%}. {places['unknown']} more are in clips of several sentences. "
                f"If those are all wrong, it is {places['between'] / places.total():.0%}."
            )

    @staticmethod
    def _place_of_cut(book: Audiobook, end_s: float, next_start_s: float) -> str:
        utterance = book.utterance_at(end_s) or book.utterance_at(next_start_s)
        if not utterance:
            return "between"
        return "unknown" if utterance.name in SEVERAL_SENTENCES else "inside"

    def confidence(self) -> None:
        transcribe = {"model": self._args.model, "language": "en", "confidence": True}
        speakers = [reader for reader in self._readers if reader.isdigit()]
        table = self._root / "clips.csv"
        header, *rows = (self._args.speech / "metadata.csv").read_text(encoding="utf-8").splitlines()
        folders = tuple(f"librispeech/{speaker}/" for speaker in speakers)
        if not self._args.tuning:
            folders += ("ljspeech/", "common_voice/en/")
        table.write_text("\n".join([header, *(row for row in rows if row.startswith(folders))]), encoding="utf-8")

        clips = sorted(self._run({"table": table, "audio": self._args.speech}, transcribe=transcribe), key=_confidence)
        errors = np.array([clip["wer"] * len(clip["captions"][0].split()) for clip in clips])
        words = np.array([len(clip["captions"][0].split()) for clip in clips])
        fifth = len(clips) // 5
        error_share = errors[:fifth].sum() / errors.sum()
        word_share = words[:fifth].sum() / words.sum()
        print(
            f"Confidence, {len(clips)} clips with {errors.sum():.0f} word errors: the worst fifth, up to "
            f"{clips[fifth - 1]['confidence']}, has {error_share:.0%} of the errors and {word_share:.0%} of the words. "
            f"Without it, the WER falls from {errors.sum() / words.sum():.1%} "
            f"to {errors[fifth:].sum() / words[fifth:].sum():.1%}."
        )

    def long(self) -> None:
        """Time the alignment of made-up books of 1 and 10 hours, in which a tenth of the words are misheard."""
        all_text = " ".join(sentence.text for sentences in self._all_sentences.values() for sentence in sentences)
        vocabulary = [word for word in all_text.lower().split() if word.isalpha()]
        rng = random.Random(0)
        for hours in (0.01, 1, 10):  # The first is only to compile the aligner.
            sentences = [rng.choices(vocabulary, k=20) for _ in range(round(hours * WORDS_PER_HOUR / 20))]
            text = "\n\n".join(f"{' '.join(words).capitalize()}." for words in sentences)
            true_words = [word for words in sentences for word in words]
            transcribed_words = [f" {word if rng.random() > 0.1 else rng.choice(vocabulary)}" for word in true_words]
            pauses_ms = np.zeros(len(transcribed_words) + 1, np.int64)
            start = time.perf_counter()
            alignment = align_text(KnownText(text, "en"), transcribed_words, pauses_ms, "en")
            seconds = time.perf_counter() - start
            tracemalloc.start()
            align_text(KnownText(text, "en"), transcribed_words, pauses_ms, "en")
            peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            if hours >= 1:
                found = alignment.is_word_read.mean()
                print(f"Aligning {hours} h: {seconds:.1f} s and {peak_mb:.0f} MB, with {found:.1%} of the words found.")


def _confidence(clip: Any) -> float:
    return float(clip["confidence"])


def main() -> None:
    names = ["text", "sonnet", "sentences", "confidence", "long"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("sonnet", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--tuning", action="store_true", help="use the readers on which thresholds are chosen")
    parser.add_argument("--folder", type=Path, help="keep the audiobooks and the store here, to look at or to reuse")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(args, args.folder or Path(scratch))
        for name in args.only:
            getattr(benchmark, name)()


if __name__ == "__main__":
    main()
