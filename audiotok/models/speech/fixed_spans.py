"""Cut a recording around spans that must stay exactly as they are, because the user has edited them.

A *segment* is a stretch of speech, a sentence or a subtitle. An *excerpt* is a part of the recording between two cuts,
which becomes a clip unless it has a reject reason. A *block* is one fixed span, or the union of several that overlap.
All times are whole milliseconds.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from audiotok.models.speech.cutting import MARGIN_MS, Excerpt, SpeechSegment, join_into_clips
from audiotok.models.speech.text_joining import join_texts

SPLIT_BY_EDIT = "split_by_edit"
_BARRIER = "barrier"  # the reject reason of a segment that only keeps clips from being joined across a fixed span

Span = tuple[int, int]


def join_around_spans(
    segments: Sequence[SpeechSegment], spans: Sequence[Span], bounds_ms: tuple[int, int], recording_ms: int
) -> list[Excerpt]:
    """Join segments into excerpts, so that each span becomes a clip and no other clip overlaps a span.

    If the usual cuts already give every span, no cut moves. So an edit alone never changes another clip.
    """
    excerpts = join_into_clips(segments, *bounds_ms)
    usual_spans = [(excerpt.start, min(excerpt.end, recording_ms)) for excerpt in excerpts]
    fixed = set(spans)
    if fixed <= set(usual_spans):
        return [
            excerpt._replace(reason=None, detail=None) if span in fixed else excerpt
            for excerpt, span in zip(excerpts, usual_spans, strict=True)
        ]

    blocks = _merge_overlapping(sorted(fixed))
    block_ends = [end for _, end in blocks]
    segments_by_block: dict[Span, list[SpeechSegment]] = defaultdict(list)
    remaining = [SpeechSegment(start, end, reason=_BARRIER) for start, end in blocks]
    for segment in segments:
        if segment.start < recording_ms:
            segment = segment._replace(end=min(segment.end, recording_ms))
        nearby_blocks = blocks[bisect_right(block_ends, segment.start) : bisect_right(block_ends, segment.end) + 1]
        touched = [block for block in nearby_blocks if _shared_ms(segment, block) > 0]
        for block in touched:
            segments_by_block[block].append(segment)
        remaining += _parts_outside(segment, touched)

    remaining.sort(key=lambda segment: segment.start)
    excerpts = [excerpt for excerpt in join_into_clips(remaining, *bounds_ms) if excerpt.reason != _BARRIER]
    for span in fixed:
        block = blocks[bisect_right(block_ends, span[0])]
        excerpts.append(_excerpt_of_span(span, segments_by_block[block]))
    return sorted(excerpts, key=lambda excerpt: (excerpt.start, excerpt.end))


def _merge_overlapping(spans: list[Span]) -> list[Span]:
    blocks: list[Span] = []
    for start, end in spans:
        if blocks and start < blocks[-1][1]:
            blocks[-1] = (blocks[-1][0], max(end, blocks[-1][1]))
        else:
            blocks.append((start, end))
    return blocks


def _shared_ms(segment: SpeechSegment, span: Span) -> int:
    return min(segment.end, span[1]) - max(segment.start, span[0])


def _parts_outside(segment: SpeechSegment, blocks: list[Span]) -> Iterator[SpeechSegment]:
    """Yield the parts of a segment that lie outside these blocks, except those no longer than a margin.

    A text cannot be divided. So if a segment with a text loses more than a margin, or is split, its parts are rejected.
    """
    if not blocks:
        yield segment
        return
    lost_ms = sum(_shared_ms(segment, block) for block in blocks)
    starts = [segment.start, *(end for _, end in blocks)]
    ends = [*(start for start, _ in blocks), segment.end]
    parts = [segment._replace(start=start, end=end) for start, end in zip(starts, ends, strict=True)]
    parts = [part for part in parts if part.end - part.start > MARGIN_MS]
    for part in parts:
        if part.text and not part.reason and (lost_ms > MARGIN_MS or len(parts) > 1):
            detail = f"{part.start / 1000:.2f} s to {part.end / 1000:.2f} s shares its text with an edited clip"
            part = part._replace(text="", reason=SPLIT_BY_EDIT, detail=detail)
        yield part


def _excerpt_of_span(span: Span, nearby: list[SpeechSegment]) -> Excerpt:
    """Return a span with the text and speaker of its segments. It has no text if it holds only part of a segment."""
    whole = []  # the segments that lie in the span, apart from a margin
    divided = []
    for segment in nearby:
        shared_ms = _shared_ms(segment, span)
        if shared_ms > 0 and shared_ms >= segment.end - segment.start - MARGIN_MS:
            whole.append(segment)
        elif shared_ms > MARGIN_MS:
            divided.append(segment)
    has_all_text = not divided and all(segment.text for segment in whole)
    speakers = {segment.speaker for segment in (*whole, *divided)}
    text = join_texts(segment.text for segment in whole) if has_all_text else ""
    return Excerpt(*span, text, reason=None, speaker=speakers.pop() if len(speakers) == 1 else None)
