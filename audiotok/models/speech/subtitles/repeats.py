"""Remove the repeats of text that several cues show, but that is said only once.

A *cue* is one subtitle, and its times are in milliseconds. There are four kinds of repeat:

    doubled       the same cue is written twice
    growing       each cue repeats the one before, with one more word
    rolling       each cue starts with the last lines of the one before, as in YouTube's automatic captions
    highlighted   a sentence is shown once for each word, with that word marked

People do repeat themselves. So equal text alone is never taken for a repeat: the times, the markup or the rest of the
file must show it too.
"""

from itertools import pairwise

from audiotok.models.speech.cutting import LONGEST_SILENCE_MS
from audiotok.models.speech.subtitles.cues import TIMING_TOLERANCE_MS, Cue, can_be_said_in

_MAX_ROLLING_LINES = 15  # the height of a television's grid of captions
_MIN_GROWING_CUES = 4  # A run of this many growing cues is merged even if the rest of the file does not grow.


def remove_repeats(cues: list[Cue]) -> list[Cue]:
    """Return cues in which each spoken word appears once. The cues are sorted by their start."""
    cues = _remove_doubles(cues)
    cues = _merge_growing(cues)
    cues = _remove_rolling_lines(cues)
    return _merge_redrawn(cues)


def _remove_doubles(cues: list[Cue]) -> list[Cue]:
    """Keep one of the cues that have the same times and the same lines."""
    return list({(cue.start, cue.end, cue.lines): cue for cue in cues}.values())


def _merge_growing(cues: list[Cue]) -> list[Cue]:
    """Replace each run of growing cues with one cue, which has the times of the whole run and its last text."""
    runs = [[cues[0]]]
    for previous, cue in pairwise(cues):
        if _grows(previous, cue):
            runs[-1].append(cue)
        else:
            runs.append([cue])

    # Rolling captions grow too, but by whole lines, which have their own times. So only added words are counted.
    added_word_counts = [sum(_extends_last_line(*pair) for pair in pairwise(run)) for run in runs]
    is_growing_file = sum(added_word_counts) >= max(len(cues) / 3, 2)
    merged = []
    for run, added_word_count in zip(runs, added_word_counts, strict=True):
        if is_growing_file or added_word_count + 1 >= _MIN_GROWING_CUES:
            merged.append(run[-1]._replace(start=run[0].start, end=max(cue.end for cue in run)))
        else:
            merged += run
    return merged


def _grows(previous: Cue, cue: Cue) -> bool:
    """Return True if a cue shows all of the previous cue's text and more, soon after it."""
    if cue.start - previous.end > LONGEST_SILENCE_MS or cue.lines[0].voice != previous.lines[0].voice:
        return False
    return cue.text != previous.text and cue.text.startswith(previous.text)


def _extends_last_line(previous: Cue, cue: Cue) -> bool:
    """Return True if a cue that grows has no more lines than the previous cue."""
    return len(cue.lines) <= len(previous.lines)


def _remove_rolling_lines(cues: list[Cue]) -> list[Cue]:
    """Keep each line only once in rolling captions. Return any other subtitles unchanged."""
    repeat_counts = [0] + [_count_repeated_lines(previous, cue) for previous, cue in pairwise(cues)]
    new_line_counts = [len(cue.lines) - count for cue, count in zip(cues, repeat_counts, strict=True) if count]
    # Captions are rolling if about half of the cues or more start with a repeat, and one of those adds a new line.
    is_rolling = len(new_line_counts) >= len(cues) // 2 and any(new_line_counts)
    if not is_rolling:
        return cues
    cleaned_cues: list[Cue] = []
    for cue, repeat_count in zip(cues, repeat_counts, strict=True):
        if new_lines := cue.lines[repeat_count:]:
            cleaned_cues.append(Cue(cue.start, cue.end, new_lines))
        elif cue.start <= cleaned_cues[-1].end + TIMING_TOLERANCE_MS:
            # The line's last word may be spoken only while the line is repeated, so extend the earlier cue.
            cleaned_cues[-1] = cleaned_cues[-1]._replace(end=cue.end)
    return cleaned_cues


def _count_repeated_lines(previous: Cue, cue: Cue) -> int:
    """Return how many of a cue's first lines are the previous cue's last lines.

    A count that leaves a new line is preferred, so that a line which is said again and again is kept each time.
    """
    max_count_with_new_line = min(len(cue.lines) - 1, _MAX_ROLLING_LINES)
    for count in (*range(max_count_with_new_line, 0, -1), len(cue.lines)):
        if cue.lines[:count] == previous.lines[-count:]:
            return count
    return 0


def _merge_redrawn(cues: list[Cue]) -> list[Cue]:
    """Merge consecutive cues that show the same text while it is said once."""
    merged = [cues[0]]
    highlights = {cues[0].highlight}  # those of the cues in `merged[-1]`
    for previous, cue in pairwise(cues):
        if _is_redrawn(previous, cue, highlights):
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, cue.end))
            highlights.add(cue.highlight)
        else:
            merged.append(cue)
            highlights = {cue.highlight}
    return merged


def _is_redrawn(previous: Cue, cue: Cue, earlier_highlights: set[str | None]) -> bool:
    """Return True if a cue only shows the previous cue again. `earlier_highlights` are those seen of this text."""
    gap_ms = cue.start - previous.end
    if cue.lines != previous.lines or gap_ms > LONGEST_SILENCE_MS:
        return False
    if gap_ms < -TIMING_TOLERANCE_MS:  # Nobody says the same thing twice at once.
        return True
    if cue.highlight:  # If the same word is marked again, the sentence is being said again.
        return cue.highlight not in earlier_highlights
    if gap_ms > TIMING_TOLERANCE_MS:
        return False
    # Between two words, a highlighted sentence is shown with no word marked.
    is_highlighted = any(earlier_highlights)
    shorter_ms = min(previous.end - previous.start, cue.end - cue.start)
    is_sentence = " " in cue.text  # The times of a cue of one word are too rough to judge.
    return is_highlighted or (is_sentence and not can_be_said_in(cue.text, shorter_ms))
