"""Join real sentences into conversations whose truth is known, and judge the clips that are cut from them."""

import csv
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import soundfile

import audiotok
from audiotok.models.speech.vad import Vad

RATE_HZ = 16_000
MAX_SECOND_VOICE_SECONDS = 0.3  # A clip with more than this of a second voice is mixed.


class TrueTurn(NamedTuple):
    speaker: str
    start: float
    end: float


def trimmed_sentences(folder, speakers):
    """Return each speaker's sentences from `folder`/metadata.csv, without the silence before and after them."""
    vad = Vad()
    sentences = defaultdict(list)
    with (folder / "metadata.csv").open(encoding="utf-8", newline="") as table:
        for row in csv.DictReader(table):
            if row["speaker"] in speakers:
                samples = audiotok.read_audio(folder / row["file_name"], RATE_HZ)[0]
                segments, _ = vad.find_speech([samples])
                sentences[row["speaker"]].append(samples[segments[0, 0] : segments[-1, 1]])
    return dict(sentences)


@dataclass
class Conversation:
    samples: np.ndarray
    turns: list[TrueTurn]

    @classmethod
    def from_files(cls, audio, rttm):
        lines = [line.split() for line in rttm.read_text().splitlines()]
        turns = [TrueTurn(fields[7], float(fields[3]), float(fields[3]) + float(fields[4])) for fields in lines]
        return cls(audiotok.read_audio(audio, RATE_HZ)[0], turns)

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, self.samples, RATE_HZ)
        return path

    @property
    def speech_seconds(self):
        return sum(turn.end - turn.start for turn in self.turns)

    def seconds_by_speaker(self, clip):
        seconds = Counter()
        for turn in self.turns:
            seconds[turn.speaker] += max(min(turn.end, clip["end_s"]) - max(turn.start, clip["start_s"]), 0)
        return seconds

    def main_speaker(self, clip):
        return self.seconds_by_speaker(clip).most_common(1)[0][0]

    def is_mixed(self, clip):
        seconds = self.seconds_by_speaker(clip)
        return seconds.total() - max(seconds.values()) > MAX_SECOND_VOICE_SECONDS


def make_conversation(sentences, seed, count=None, pause_seconds=(0.1, 0.5)):
    """Return up to `count` of the sentences, each by another speaker than the last. A negative pause is an overlap."""
    chance = random.Random(seed)
    unused = [(speaker, samples) for speaker, own in sentences.items() for samples in own]
    chance.shuffle(unused)
    mix = np.zeros(sum(len(samples) + RATE_HZ for _, samples in unused), np.float32)
    turns = []
    start = 0
    while len(turns) != count:
        previous_speaker = turns[-1].speaker if turns else None
        index = next((index for index, (speaker, _) in enumerate(unused) if speaker != previous_speaker), None)
        if index is None:
            break
        speaker, samples = unused.pop(index)
        mix[start : start + len(samples)] += samples
        turns.append(TrueTurn(speaker, start / RATE_HZ, (start + len(samples)) / RATE_HZ))
        start += len(samples) + round(chance.uniform(*pause_seconds) * RATE_HZ)
    return Conversation(mix[: round((turns[-1].end + 0.3) * RATE_HZ)], turns)
