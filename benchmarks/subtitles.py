"""Compare audiotok's reading of subtitles with FFmpeg's, and show that cues with equal times take linear time.

    python -m benchmarks.subtitles FOLDER

FOLDER is searched for subtitle files, and for Python files that hold whole subtitle files as strings, as pycaption's
tests do. The repositories of pysrt, webvtt-py and pycaption make a good FOLDER.

FFmpeg's parsers come with PyAV, and share no code with ours. A file in which FFmpeg finds no cue goes to pysubs2, whose
parser of SubRip and WebVTT audiotok does not use. A file is the *same* if both sides give the same cues, with the same
times and words. Every cue that differs is printed, unless audiotok rejects a cue of that file and so tells the user.
The last table counts the words that audiotok then removes on purpose, by the rule that removes them.
"""

import argparse
import ast
import io
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import av
import pysubs2

from audiotok.errors import BadInput
from audiotok.ingest.sidecar_names import SUBTITLES
from audiotok.ingest.sidecars import read_sidecar_text
from audiotok.models.speech.cutting import join_into_clips
from audiotok.models.speech.subtitles import parse_subtitles
from audiotok.models.speech.subtitles.formats import read_cues
from audiotok.models.speech.subtitles.notes import remove_notes
from audiotok.models.speech.subtitles.repeats import remove_repeats

PlainCue = tuple[int, int, str]  # the start and the end in milliseconds, and the words with one space between them

CUE_COUNTS = (10_000, 40_000)
FFMPEG_FORMAT_BY_SUFFIX = {".srt": "srt", ".vtt": "webvtt", ".ass": "ass", ".ssa": "ass"}


def find_subtitles(folder: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the text and FFmpeg's name for the format of each subtitle file under a folder."""
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if ffmpeg_format := FFMPEG_FORMAT_BY_SUFFIX.get(path.suffix.lower()):
            encoding = "cp1252" if "1252" in path.name else "utf-8"
            yield name, read_sidecar_text(io.BytesIO(path.read_bytes()), SUBTITLES, encoding), ffmpeg_format
        elif path.parent.name == "fixtures" and path.name in ("srt.py", "webvtt.py"):
            for node in ast.walk(ast.parse(path.read_text())):  # The file is parsed, and never run.
                if isinstance(node, ast.Return) and isinstance(node.value, ast.Constant):
                    yield f"{name}:{node.lineno}", str(node.value.value), path.stem


def ffmpeg_cues(text: str, ffmpeg_format: str) -> list[PlainCue]:
    """Return the cues that FFmpeg finds, without those that have no words. There are none if it refuses the file."""
    cues = []
    try:
        with av.open(io.BytesIO(text.encode()), format=ffmpeg_format) as container:
            for packet in container.demux():
                if packet.pts is None:  # This packet marks the end of the file.
                    continue
                start = round(1000 * packet.pts * packet.time_base)
                end = start + round(1000 * (packet.duration or 0) * packet.time_base)
                for subtitle in packet.decode():
                    if words := substation_words(subtitle.ass.decode()):
                        cues.append((start, end, words))
    except av.FFmpegError:
        return []
    return cues


def pysubs2_cues(text: str, ffmpeg_format: str) -> list[PlainCue]:
    """Return the cues that pysubs2 finds, without those that have no words."""
    events = pysubs2.SSAFile.from_string(text, format_=ffmpeg_format.removeprefix("web")).events
    return [(event.start, event.end, " ".join(words)) for event in events if (words := event.plaintext.split())]


def substation_words(event: str) -> str:
    """Return the words of a SubStation event, which is the form in which FFmpeg gives every cue."""
    text = event.split(",", 8)[-1]
    text = re.sub(r"\{\\[^}]*\}", "", text)
    return " ".join(re.sub(r"\\[Nnh]", " ", text).split())


def compare(name: str, text: str, ffmpeg_format: str) -> tuple[str, int]:
    """Print how our cues differ from the other parser's. Return the file's outcome, and how many cues are the same."""
    theirs = Counter(ffmpeg_cues(text, ffmpeg_format) or pysubs2_cues(text, ffmpeg_format))
    try:
        cues, bad_cues = read_cues(text)
    except BadInput as error:
        if theirs:
            print(f"{name}: refused ({error.detail}), but the other parser finds {theirs.total()} cues")
        return "refused by audiotok only" if theirs else "no cue in either", 0

    ours = Counter((cue.start, cue.end, " ".join(line.text for line in cue.lines)) for cue in cues)
    same_count = (ours & theirs).total()
    if bad_cues:
        print(f"{name}: rejected {'; '.join(str(cue.detail) for cue in bad_cues)}")
        return "has a cue that audiotok rejects", same_count
    if not theirs:
        print(f"{name}: the other parsers find no cue, and audiotok {len(cues)}")
        return "read by audiotok only", 0
    for parser, own_cues in (("audiotok", ours - theirs), ("the other parser", theirs - ours)):
        for cue in own_cues:
            print(f"{name}: only {parser} has {cue}")
    return "same" if ours == theirs else "different", same_count


def count_removed_words(text: str) -> Counter[str]:
    """Return how many words a file's cues have, and how many of them each rule removes or rejects."""
    cues = sorted(read_cues(text)[0], key=lambda cue: cue.start)
    said_once = remove_repeats(cues)
    segments = parse_subtitles(text)
    in_cues, without_repeats, without_notes, without_labels = (
        sum(len(item.text.split()) for item in items) for items in (cues, said_once, remove_notes(said_once), segments)
    )
    counts = Counter(
        {
            "in all cues": in_cues,
            "repeats": in_cues - without_repeats,
            "notes": without_repeats - without_notes,
            "speakers' labels and marks": without_notes - without_labels,
        }
    )
    for segment in segments:
        counts[f"rejected as {segment.reason}" if segment.reason else "in captions"] += len(segment.text.split())
    return counts


def compare_folder(folder: Path) -> None:
    """Print the differences from the other parser in each file under a folder, and then the totals."""
    outcomes: Counter[str] = Counter()
    words: Counter[str] = Counter()
    same_cues = 0
    for name, text, ffmpeg_format in find_subtitles(folder):
        outcome, same_count = compare(name, text, ffmpeg_format)
        outcomes[outcome] += 1
        same_cues += same_count
        if outcome not in ("refused by audiotok only", "no cue in either"):
            words += count_removed_words(text)
    print(f"\n{outcomes.total()} files, with {same_cues:,} cues that are the same in both parsers")
    for outcome, count in outcomes.most_common():
        print(f"{count:8,}  {outcome}")
    print("\nwords")
    for rule, count in words.most_common():
        print(f"{count:8,}  {rule}")


def time_equal_cues() -> None:
    """Print how much longer four times as many cues take to parse and join, if they all have the same times."""
    print(f"\nThe time of {CUE_COUNTS[1]:,} cues against {CUE_COUNTS[0]:,}. Linear time gives 4, and quadratic 16.")
    timings = {"of 4 s": "00:01.000 --> 00:05.000", "of no length": "00:01.000 --> 00:01.000"}
    for description, timing in timings.items():
        seconds = []
        for count in CUE_COUNTS:
            text = "".join(f"{timing}\nword {number:05}\n\n" for number in range(count))
            started = time.process_time()
            join_into_clips(parse_subtitles(text), 3000, 20_000)
            seconds.append(time.process_time() - started)
        print(f"{seconds[1] / seconds[0]:8.1f}  cues {description} ({seconds[1]:.2f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="with no folder, only the time is measured")
    if folder := parser.parse_args().folder:
        compare_folder(folder)
    time_equal_cues()


if __name__ == "__main__":
    main()
