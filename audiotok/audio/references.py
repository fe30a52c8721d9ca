"""Refer to a clip's audio, and open and decode it.

A *recording* is a whole audio file. It may be a file of its own, a member of an archive, or a cell of a table.
A *span* is the part of a recording between a start time and an end time. A clip is either a recording or a span.
A *block* is an `AudioBlock`: consecutive decoded samples, [time, channels]. Its *repair* is a note which says how the
decoder worked around a defect of the file.
"""

import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from audiotok.audio.blocks import BLOCK_SAMPLES, AudioBlock
from audiotok.audio.decode import decode_file
from audiotok.audio.decoded_cache import FILE_BYTES_SUBFOLDER, DecodedAudioCache
from audiotok.audio.embedded import EmbeddedAudioReader
from audiotok.errors import BadInput
from audiotok.io import downloads, files

SPAN_SLACK_SECONDS = 0.5  # Tables round their times, so a span may end this far past the end of its recording.
_BYTES_PER_SAMPLE = 4  # float32
_MIN_SPAN_IN_SMALL_UNITS = 100  # No real clip is shorter than 100 milliseconds or 100 samples.


@dataclass(frozen=True)
class AudioRef:
    """A reference to one clip's audio. An `AudioOpener` opens and decodes it."""

    uri: str
    stat: files.FileStat  # The file's size and etag when the run listed it.
    cell: str | None = None  # Where the audio is inside the file: `COLUMN:ROW` in a table, or a member of an archive.
    start_s: float | None = None  # None means the whole recording.
    end_s: float | None = None  # None means up to the end of the recording.
    archive_key: str | None = None  # The clip's key, if the file holds ready-made tokens and not audio.
    channel: int | None = None  # None means the mean of all channels.

    # The fields below do not change which audio is meant, so they are left out of comparisons.
    digest: str | None = field(default=None, compare=False)  # The hash of the recording: its bytes' key in `cache`.
    content: str | None = field(default=None, compare=False)  # The hash of the clip: its samples' key in `cache`.
    gain_db: float | None = field(default=None, compare=False)  # A gain that the user of the samples must apply.
    cache: DecodedAudioCache | None = field(default=None, compare=False)  # An earlier job may have put the audio here.

    @property
    def recording(self) -> "AudioRef":
        """A reference to the whole recording that this clip is from, with all its channels."""
        return replace(self, start_s=None, end_s=None, channel=None)


class AudioOpener:
    """A thread-safe opener for the clips of one batch.

    Whatever several of the clips share, such as a recording or a table's row group, is read only once.
    `on_block` is called after each block is decoded, as a sign of progress.
    """

    def __init__(self, batch: Sequence[AudioRef], on_block: Callable[[], object] = lambda: None) -> None:
        self._on_block = on_block
        self._spans_by_recording: dict[AudioRef, list[AudioRef]] = defaultdict(list)
        for reference in batch:
            if reference.start_s is not None:
                self._spans_by_recording[reference.recording].append(reference)
        self._opened_span_counts: Counter[AudioRef] = Counter()
        self._decoded_recordings: dict[AudioRef, _DecodedRecording] = {}
        self._embedded = EmbeddedAudioReader((reference.uri, reference.cell) for reference in batch if reference.cell)
        self._lock = threading.Lock()

    def blocks(self, reference: AudioRef, max_seconds: float | None = None) -> Iterator[AudioBlock]:
        """Yield a clip's decoded blocks at the file's own sample rate. They stop soon after `max_seconds`."""
        if reference.start_s is None:
            blocks = self._decode(reference, max_seconds)
        else:
            blocks = self._recording_for_span(reference).read_span(reference, max_seconds)
        for block in blocks:
            yield block if reference.channel is None else _select_channel(block, reference.channel)

    @contextmanager
    def file(self, reference: AudioRef) -> Iterator[BinaryIO]:
        """Open a clip's whole recording without decoding it, as a BytesIO or as an unbuffered local file.

        Raises FileChanged if the file is no longer as it was when the run listed it.
        The bytes come from `reference.cache` if they are there, and otherwise from the file, archive or table itself.
        """
        if reference.cache and reference.digest:
            cached_file = reference.cache.open_entry(FILE_BYTES_SUBFOLDER, reference.digest)
            if cached_file:
                with cached_file:
                    yield cached_file
                return
        try:
            if reference.cell is None:
                with downloads.local_copy(reference.uri, reference.stat) as path, open(path, "rb", buffering=0) as file:
                    yield file
            else:
                with self._embedded.read(reference.uri, reference.stat, reference.cell) as file:
                    yield file
        except (BadInput, FileNotFoundError, IndexError, pa.ArrowInvalid):
            # If the file has changed, then that is the real cause of the error, and is reported in its place.
            files.check_unchanged(reference.uri, reference.stat)
            raise
        if not files.is_remote(reference.uri):  # A remote file was already checked when it was downloaded.
            files.check_unchanged(reference.uri, reference.stat)

    def _decode(self, reference: AudioRef, max_seconds: float | None = None) -> Iterator[AudioBlock]:
        """Open a recording and yield its decoded blocks, calling `on_block` for each."""
        with self.file(reference) as file:
            for block in decode_file(file, max_seconds):
                self._on_block()
                yield block

    def _recording_for_span(self, span: AudioRef) -> "_DecodedRecording":
        """Return the decoded recording that a span is from, and decode it if this is its first span.

        The recording stays in `_decoded_recordings` until all of its spans in the batch have been opened.
        """
        recording = span.recording
        with self._lock:
            spans = self._spans_by_recording[recording]
            decoded = self._decoded_recordings.pop(recording, None)
            if decoded is None:
                # Decode to the very end, even past the last span. Then damage late in the file rejects a span
                # whichever other spans happen to be in its batch.
                decoded = _DecodedRecording(self._decode(recording), spans)
            self._opened_span_counts[recording] += 1
            if self._opened_span_counts[recording] < len(spans):
                self._decoded_recordings[recording] = decoded  # Put it back for the remaining spans.
            return decoded


def _select_channel(block: AudioBlock, channel: int) -> AudioBlock:
    """Return the block with only one of its channels, [time, 1]. Raise BadInput if it has no such channel."""
    channel_count = block.samples.shape[1]
    if channel >= channel_count:
        raise BadInput("bad_channel", f"there is no channel {channel} among its {channel_count}, which count from 0")
    return replace(block, samples=np.ascontiguousarray(block.samples[:, channel : channel + 1]))


class _DecodedRecording:
    """A recording that is decoded once, so that several spans can be read from it.

    The samples that the spans need are kept in a sparse temporary file. Decoding always starts at the beginning,
    because after a seek in a lossy format the samples depend on where the seek landed. A *frame* here is one sample
    of each channel.
    """

    def __init__(self, blocks: Iterator[AudioBlock], spans: Sequence[AudioRef]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  It is closed when this object is dropped.
        self._file_lock = threading.Lock()
        self._frame_count = 0
        self._repair: str | None = None  # The first defect of the file that the decoder worked around.
        self._repair_frame = 0  # The frame at which that repair starts.
        self._error: BadInput | None = None  # If decoding fails, every span raises this.
        try:
            self._store_needed_blocks(blocks, spans)
        except BadInput as error:
            self._error = error

    def _store_needed_blocks(self, blocks: Iterator[AudioBlock], spans: Sequence[AudioRef]) -> None:
        """Go through all the blocks, and write those that overlap a span to their place in the temporary file.

        This also records the recording's sample rate, channel count, length and first repair.
        """
        # The (start_s, end_s) of the spans that have not been reached yet, with the earliest last.
        upcoming_spans = sorted(((span.start_s or 0, span.end_s or np.inf) for span in spans), reverse=True)
        needed_until_s = -np.inf  # The latest end of any span that has started so far.
        for block in blocks:
            self._rate_hz = block.rate_hz
            self._channels = block.samples.shape[1]
            first_frame = self._frame_count
            self._frame_count += len(block.samples)
            if block.repair and not self._repair:
                self._repair = block.repair
                self._repair_frame = first_frame

            block_start_s = first_frame / self._rate_hz
            block_end_s = self._frame_count / self._rate_hz
            while upcoming_spans and upcoming_spans[-1][0] <= block_end_s:
                _, span_end_s = upcoming_spans.pop()
                needed_until_s = max(needed_until_s, span_end_s)
            if block_start_s <= needed_until_s:
                self._seek_to_frame(first_frame)
                self._file.write(np.ascontiguousarray(block.samples).data)

    def _seek_to_frame(self, frame: int) -> None:
        self._file.seek(frame * self._channels * _BYTES_PER_SAMPLE)

    def read_span(self, span: AudioRef, max_seconds: float | None) -> Iterator[AudioBlock]:
        """Yield the blocks of a span's first `max_seconds`, or of all of it.

        Raises BadInput if the recording could not be decoded, or if the span lies outside it.
        """
        if self._error is not None:
            raise self._error
        start, end = self._frame_range(span)
        repair = self._repair if self._repair_frame < end else None  # A defect after the span does not affect it.
        end = min(end, self._frame_count)
        if max_seconds is not None:
            end = min(end, start + int(max_seconds * self._rate_hz) + 1)

        frames_per_block = BLOCK_SAMPLES // self._channels
        for first_frame in range(start, end, frames_per_block):
            samples = np.empty((min(end - first_frame, frames_per_block), self._channels), np.float32)
            with self._file_lock:
                self._seek_to_frame(first_frame)
                self._file.readinto(samples.data)
            yield AudioBlock(samples, self._rate_hz, repair)

    def _frame_range(self, span: AudioRef) -> tuple[int, int]:
        """Return a span's start and end in frames. Raise BadInput if it is empty or lies outside the recording."""
        start = round((span.start_s or 0) * self._rate_hz)
        end = self._frame_count if span.end_s is None else round(span.end_s * self._rate_hz)
        is_empty = start >= min(end, self._frame_count)
        ends_too_late = end > self._frame_count + SPAN_SLACK_SECONDS * self._rate_hz
        if is_empty or ends_too_late:
            raise BadInput(
                "bad_span",
                f"{span.start_s:g} s to {end / self._rate_hz:g} s is not inside a recording of "
                f"{self._frame_count / self._rate_hz:g} s. {self._bad_span_advice(span)}",
            )
        return start, end

    def _bad_span_advice(self, span: AudioRef) -> str:
        """Guess why a span lies outside its recording, and return a sentence that tells the user what to set."""
        start = span.start_s or 0
        end = span.end_s or start
        length = (end - start) or end  # If the span has no end or no length, its time is judged in its place.
        recording_seconds = self._frame_count / self._rate_hz
        if length >= _MIN_SPAN_IN_SMALL_UNITS:
            # The times may not be seconds. Find a smaller unit in which the span would fit inside the recording.
            for unit, units_per_second in (("milliseconds", 1000), ("samples", self._rate_hz)):
                if end / units_per_second <= recording_seconds + SPAN_SLACK_SECONDS:
                    return f"The times look like {unit}: if so, set `time_unit: {unit}` on its source."
        return "If the file is already cut, set `spans: false` on its source."
