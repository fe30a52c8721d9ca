"""Join real sentences into audiobooks whose truth is known, and judge the clips that are cut from them."""

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import audiotok
from audiotok.models.speech.vad import Vad

RATE_HZ = 16_000
# A clip may lack this much of a sentence's speech, or have this much of its neighbour's.
TOLERANCE_SECONDS = 0.1


class Sentence(NamedTuple):
    text: str
    samples: np.ndarray
    name: str  # of its file, without the suffix


class Utterance(NamedTuple):
    """One sentence of an audiobook. Its speech runs from `start` to `end`, in seconds."""

    text: str
    start: float
    end: float
    is_in_text: bool
    name: str


def sentences_by_reader(folder, readers=None):
    """Return the English sentences of each reader. Common Voice has a voice for each, and counts as one reader."""
    sentences = defaultdict(list)
    with (folder / "metadata.csv").open(encoding="utf-8", newline="") as table:
        for row in csv.DictReader(table):
            if row["corpus"] not in ("librispeech", "ljspeech", "common_voice_en"):
                continue
            if readers and row["speaker"] not in readers:
                continue
            text, name = row["text"], Path(row["file_name"]).stem
            samples = audiotok.read_audio(folder / row["file_name"], RATE_HZ)[0]
            if row["corpus"] == "librispeech":  # Its transcripts have no case or punctuation.
                sentences[row["speaker"]].append(Sentence(f"{text.capitalize()}.", samples, name))
                continue
            earlier = sentences[row["corpus"]]
            if earlier and not earlier[-1].text.endswith("."):  # LJSpeech divides long sentences among its clips.
                first_part = earlier.pop()
                text, samples = f"{first_part.text} {text}", np.concatenate([first_part.samples, samples])
            earlier.append(Sentence(text, samples, name))
    return {reader: [one for one in found if one.text.endswith(".")] for reader, found in sentences.items()}


@dataclass
class Audiobook:
    samples: np.ndarray
    text: str
    utterances: list[Utterance]

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, self.samples, RATE_HZ)
        path.with_suffix(".txt").write_text(self.text)

    def spoken_in(self, clip):
        """Return the utterances of which a clip has some speech."""
        start, end = clip["start_s"] + TOLERANCE_SECONDS, clip["end_s"] - TOLERANCE_SECONDS
        return [one for one in self.utterances if one.start < end and start < one.end]

    def is_exact(self, clip):
        """Return True if a clip has whole sentences and nothing else, and its caption is their text."""
        spoken = self.spoken_in(clip)
        is_whole = not self.utterance_at(clip["start_s"]) and not self.utterance_at(clip["end_s"])
        return is_whole and clip["captions"] == [" ".join(one.text for one in spoken)]

    def utterance_at(self, seconds):
        """Return the utterance that a cut at this time would divide, or None if it is between two."""
        for utterance in self.utterances:
            if utterance.start + TOLERANCE_SECONDS < seconds < utterance.end - TOLERANCE_SECONDS:
                return utterance
        return None


def make_audiobook(sentences, introduction, unread):
    """Return a reading of the sentences, with all that real ones have besides.

    It starts with a spoken `introduction` that is not in the text, and its third sentence is read twice. The text has a
    heading, a page number, and in its middle a paragraph of the `unread` sentences.
    """
    middle = len(sentences) // 2
    paragraphs = [" ".join(one.text for one in part) for part in (sentences[:middle], unread, sentences[middle:])]
    text = "\n\n".join(["CHAPTER IV", paragraphs[0], "17", *paragraphs[1:]]) + "\n"

    spoken = [*introduction, *sentences[:3], *sentences[2:]]
    first_take = len(introduction) + 2
    vad = Vad()
    utterances = []
    offset = 0
    for index, sentence in enumerate(spoken):
        segments, _ = vad.find_speech([sentence.samples])
        start, end = (offset + segments[0, 0]) / RATE_HZ, (offset + segments[-1, 1]) / RATE_HZ
        is_in_text = index >= len(introduction) and index != first_take
        utterances.append(Utterance(sentence.text, float(start), float(end), is_in_text, sentence.name))
        offset += len(sentence.samples)
    return Audiobook(np.concatenate([sentence.samples for sentence in spoken]), text, utterances)


def sonnet_lines(folder):
    """Return the poem's lines, each as (text, start, end) in seconds, from the subtitles in `folder`."""
    import pysubs2

    cues = pysubs2.load(str(folder / "sonnet001.srt"))[1:]  # The first cue is the sonnet's number.
    return [(cue.plaintext, cue.start / 1000, cue.end / 1000) for cue in cues]
