"""Open the audio that a row refers to: a file, a member of an archive or a cell of a table, or a span of one."""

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

SPAN_SLACK_SECONDS = 0.5  # tables round their times, so a span may end this far past its recording


@dataclass(frozen=True)
class AudioRef:
    uri: str
    stat: files.FileStat  # the file's, when the run listed it
    cell: str | None = None  # "column:row" where the file is a table, and a member's place where it is an archive
    start_s: float | None = None  # None for the whole recording
    end_s: float | None = None  # None for up to its end
    archive_key: str | None = None  # where the file is an archive of ready-made tokens
    channel: int | None = None  # None for the mean of all
    # Where an earlier job may have left the file or the clip, and under which names.
    digest: str | None = field(default=None, compare=False)
    content: str | None = field(default=None, compare=False)
    gain_db: float | None = field(default=None, compare=False)  # for whoever takes its samples to apply
    cache: DecodedAudioCache | None = field(default=None, compare=False)

    @property
    def recording(self) -> "AudioRef":
        return replace(self, start_s=None, end_s=None, channel=None)


class _Spool:
    """The wanted parts of one recording, decoded once into a sparse temporary file.

    Decoding always starts at the beginning: a seek in a lossy format gives samples that depend on where it landed.
    """

    def __init__(self, blocks: Iterator[AudioBlock], spans: Sequence[AudioRef]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._frames = 0
        self._fault: BadInput | None = None
        self._repair: tuple[int, str] | None = None  # and the frame that it starts at
        waiting = sorted(((span.start_s or 0, span.end_s or np.inf) for span in spans), reverse=True)
        wanted_until_s = -np.inf
        try:
            for block in blocks:
                self._rate_hz, self._channels = block.rate_hz, block.samples.shape[1]
                first, self._frames = self._frames, self._frames + len(block.samples)
                if block.repair and not self._repair:
                    self._repair = first, block.repair
                while waiting and waiting[-1][0] <= self._frames / self._rate_hz:
                    wanted_until_s = max(wanted_until_s, waiting.pop()[1])
                if first / self._rate_hz <= wanted_until_s:
                    self._file.seek(first * self._channels * 4)
                    self._file.write(np.ascontiguousarray(block.samples).data)
        except BadInput as fault:
            self._fault = fault
        self._lock = threading.Lock()

    def blocks(self, span: AudioRef, max_seconds: float | None) -> Iterator[AudioBlock]:
        if self._fault is not None:
            raise self._fault
        start = round((span.start_s or 0) * self._rate_hz)
        end = self._frames if span.end_s is None else round(span.end_s * self._rate_hz)
        if start >= min(end, self._frames) or end > self._frames + SPAN_SLACK_SECONDS * self._rate_hz:
            raise BadInput(
                "bad_span",
                f"{span.start_s:g} s to {end / self._rate_hz:g} s is not inside a recording of "
                f"{self._frames / self._rate_hz:g} s. {self._advice(span)}",
            )
        repair = self._repair[1] if self._repair and self._repair[0] < end else None
        end = min(end, self._frames, end if max_seconds is None else start + int(max_seconds * self._rate_hz) + 1)
        for first in range(start, end, BLOCK_SAMPLES // self._channels):
            samples = np.empty((min(end - first, BLOCK_SAMPLES // self._channels), self._channels), np.float32)
            with self._lock:
                self._file.seek(first * self._channels * 4)
                self._file.readinto(samples.data)
            yield AudioBlock(samples, self._rate_hz, repair)

    def _advice(self, span: AudioRef) -> str:
        first, last, seconds = span.start_s or 0, span.end_s or span.start_s or 0, self._frames / self._rate_hz
        if (last - first or last) >= 100:  # no clip is that short in those units
            for unit, a_second in (("milliseconds", 1000), ("samples", self._rate_hz)):
                if last / a_second <= seconds + SPAN_SLACK_SECONDS:
                    return f"The times look like {unit}: if so, set `time_unit: {unit}` on its source."
        return "If the file is already cut, set `spans: false` on its source."


class AudioOpener:
    """Opens one batch of references, from any thread. What they share, a recording or a row group, is read once."""

    def __init__(self, batch: Sequence[AudioRef], on_block: Callable[[], object] = lambda: None) -> None:
        self._on_block = on_block
        self._spans = defaultdict(list)
        for reference in batch:
            if reference.start_s is not None:
                self._spans[reference.recording].append(reference)
        self._spans_opened: Counter[AudioRef] = Counter()
        self._spools: dict[AudioRef, _Spool] = {}
        self._contents = EmbeddedAudioReader((it.uri, it.cell) for it in batch if it.cell)
        self._lock = threading.Lock()

    def blocks(self, reference: AudioRef, max_seconds: float | None = None) -> Iterator[AudioBlock]:
        if reference.start_s is None:
            blocks = self._decoded(reference, max_seconds)
        else:
            blocks = self._spool(reference.recording).blocks(reference, max_seconds)
        for block in blocks:
            yield block if reference.channel is None else _one_channel(block, reference.channel)

    def _decoded(self, reference: AudioRef, max_seconds: float | None = None) -> Iterator[AudioBlock]:
        with self.file(reference) as file:
            for block in decode_file(file, max_seconds):
                self._on_block()
                yield block

    @contextmanager
    def file(self, reference: AudioRef) -> Iterator[BinaryIO]:
        """In memory, or local and with no buffer."""
        if (
            reference.cache
            and reference.digest
            and (left := reference.cache.open_entry(FILE_BYTES_SUBFOLDER, reference.digest))
        ):
            with left:
                yield left
            return
        try:
            if reference.cell is None:
                with downloads.local_copy(reference.uri, reference.stat) as path, open(path, "rb", 0) as file:
                    yield file
            else:
                with self._contents.read(reference.uri, reference.stat, reference.cell) as copy:
                    yield copy
        except (BadInput, FileNotFoundError, IndexError, pa.ArrowInvalid):
            files.check_unchanged(reference.uri, reference.stat)
            raise
        if not files.is_remote(reference.uri):  # a download is checked as it is made
            files.check_unchanged(reference.uri, reference.stat)

    def _spool(self, recording: AudioRef) -> _Spool:
        with self._lock:
            spans = self._spans[recording]
            # To the very end, so that damage further on is the same fault whichever spans share the batch.
            spool = self._spools.pop(recording, None) or _Spool(self._decoded(recording), spans)
            self._spans_opened[recording] += 1
            if self._spans_opened[recording] < len(spans):
                self._spools[recording] = spool
            return spool


def _one_channel(block: AudioBlock, channel: int) -> AudioBlock:
    if channel >= (count := block.samples.shape[1]):
        raise BadInput("bad_channel", f"there is no channel {channel} among its {count}, which count from 0")
    return replace(block, samples=np.ascontiguousarray(block.samples[:, channel : channel + 1]))
