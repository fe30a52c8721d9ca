"""Which of a table's columns say what part of a recording a row means, and in what unit."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, permutations
from typing import Self

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import Header, Row, TableKind, cell_number, cell_text, malformed_row
from audiotok.ingest.record import Record
from audiotok.io.user_values import normalize_name, parse_number
from audiotok.recipe.source_settings import Source

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "seconds"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "milliseconds"),
    **dict.fromkeys(("sample", "samples"), "samples"),
}
_TIME = re.compile(rf"([a-z]+?)(?:_?time)?(?:_?\(?({'|'.join(_UNITS)})\)?)?")
_TIME_LIKE = re.compile(r"start|begin|onset|stop|end|time|^(t_?[012]|from|to|in|out|st|et)$")
_DECIMAL_COMMA = re.compile(r"\d+,(\d{1,2}|\d{4,})|0,\d+")
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}


def _named(header: Header, *words: str) -> list[str]:
    """The columns that are one of these words, perhaps with `time` and a unit."""
    parts = {name: found[1] for name in header.names if (found := _TIME.fullmatch(normalize_name(name)))}
    return [name for word in words for name, its_word in parts.items() if its_word == word]


def is_span_column(column: str) -> bool:
    word = found[1] if (found := _TIME.fullmatch(normalize_name(column))) else normalize_name(column)
    return word in ("start", "begin", "onset", "offset", "end", "stop", "finish", "channel", "channel_selector")


def _pick(header: Header, role: str, given: str | None, first: tuple[str, ...], *words: str) -> str | None:
    return header.pick(role, given, *dict.fromkeys([*first, *map(normalize_name, _named(header, *words))]))


def _unit(column: str | None) -> str | None:
    found = re.search(r"[^a-z]([a-z]+)\)?$|(ms)$", normalize_name(column or ""))
    return _UNITS.get(found[1] or found[2]) if found else None


def _channel_name(cell: str) -> str:
    return cell.strip().lower().removesuffix(".0")  # as pandas writes a column that has gaps


@dataclass
class SpanColumns:
    start: str | None = None
    end: str | None = None
    duration: str | None = None
    units: tuple[str, str] = ("seconds", "seconds")  # of the start, and of the other
    decimal_comma: bool = False
    channel: str | None = None
    first_channel: int = 0

    @classmethod
    def of(cls, header: Header, source: Source, is_cut: bool, file_of: Callable[[Row], object]) -> Self:
        """Beside a file that `is_cut` already, times say where it came from, unless the recipe names them."""
        spans, given = cls(), source.columns
        if source.spans and (given.start or not is_cut):
            spans._find_times(header, source)
            if not (spans.start or source.cut_by):
                spans._find_unknown_times(header, file_of)
        if given.channel or (source.spans and source.channel is None and not is_cut):
            spans._find_channel(header, given.channel)
        first, other = _unit(spans.start) or "seconds", _unit(spans.end or spans.duration)
        spans.units = (source.time_unit or first, source.time_unit or other or first)
        if spans.units.count("samples") == 1:
            raise AudiotokError(f"{header.table} has one time in samples and one not. Set `time_unit` or `columns`.")
        cells = (row.get(it) for row in header.sample for it in (spans.start, spans.end, spans.duration) if it)
        spans.decimal_comma = any(_DECIMAL_COMMA.fullmatch(str(cell).strip()) for cell in cells)
        return spans

    def _find_times(self, header: Header, source: Source) -> None:
        given = source.columns
        offset_is_end = bool(_named(header, "onset", "begin"))
        if offset_is_end and _named(header, "offset"):
            self.start = _pick(header, "start", given.start, (), "onset", "begin")
        else:
            usual = ("offset", "start", "start_s", "start_time")
            self.start = _pick(header, "start", given.start, usual, "start", "begin", "onset", "offset")
        if self.start and not given.duration:
            words = (
                "end",
                "stop",
                "finish",
                *["offset"] * (offset_is_end and self.start not in _named(header, "offset")),
            )
            self.end = _pick(header, "end", given.end, ("end", "end_s", "end_time"), *words)
        if self.start and not self.end:
            self.duration = _pick(header, "duration", given.duration, ("duration",), "duration", "dur")
        if not (self.end or self.duration or given.start or self.start in _named(header, "offset")):
            self.start = None

    def _find_unknown_times(self, header: Header, file_of: Callable[[Row], object]) -> None:
        """Two columns of numbers in which each of a file's rows starts where the last has ended, or later."""
        names = [name for name in header.names[:50] if not name.startswith("table_")]  # as our exports set aside
        numbers = {name: [parse_number(row.get(name)) for row in header.sample] for name in names}
        times = {name: [it or 0.0 for it in cells] for name, cells in numbers.items() if cells and None not in cells}
        by_file = defaultdict(list)
        for at, row in enumerate(header.sample if times else ()):
            with suppress(BadInput):
                by_file[file_of(row)].append(at)
        repeated = [rows for rows in by_file.values() if len(rows) > 1]
        way_out = "Set columns.start and columns.end in the recipe, or `spans: false`."
        for start, end in _ordered_pairs(times) if repeated else ():
            runs = (sorted((times[start][at], times[end][at]) for at in rows) for rows in repeated)
            if all(one[1] <= other[0] for run in runs for one, other in pairwise(run)):
                self.start, self.end = start, end
                header.warnings.append(f"{header.table}: took {start} and {end} for each row's span. {way_out}")
                return
        like = [name for name in times if _TIME_LIKE.search(normalize_name(name))]
        if any(_ordered_pairs({name: times[name] for name in like})) or any(
            len({times[name][at] for at in rows}) > 1 for name in like for rows in repeated
        ):
            header.warnings.append(
                f"{header.table}: {', '.join(like)} may be times, but whole files are read. {way_out}"
            )

    def _find_channel(self, header: Header, given: str | None) -> None:
        column = header.pick("channel", given, "channel", "channel_selector")
        cells = {_channel_name(str(cell)) for row in header.sample if column and (cell := row.get(column)) is not None}
        cells -= {""}
        if given or all(cell in _SIDES or (cell.isdecimal() and len(cell) < 3) for cell in cells):  # or else a brand
            self.channel = column
        if (
            header.kind in (TableKind.PLAIN, TableKind.PIPES)
            and self.channel
            and "0" not in cells
            and cells & {"1", "2"}
        ):
            self.first_channel = int("2" in cells and "1" in cells)
            header.notes.append(f"{header.table}: took {column} to count from {self.first_channel}.")

    def read(self, row: Row, record: Record) -> None:
        if self.channel and (channel := _channel_name(cell_text(row, self.channel))):
            if not (channel in _SIDES or (channel.isdecimal() and self.first_channel <= int(channel[:9]) < 1000)):
                raise malformed_row(f"{self.channel} should be a number from {self.first_channel}, or A or B")
            record.channel = _SIDES[channel] if channel in _SIDES else int(channel) - self.first_channel
        if not self.start:
            return
        start, other = (
            self._time(row, self.start, self.units[0]),
            self._time(row, self.end or self.duration, self.units[1]),
        )
        if start is None and other is not None and self.end:
            raise malformed_row(f"{self.end} is filled, but {self.start} is empty")
        if start is None:  # a duration alone describes the whole file
            return
        end = other if self.end or other is None else round(start + other, 9)
        if start < 0 or (end is not None and end <= start):
            raise malformed_row(f"the span from {start:g} s to {end} s holds no audio")
        record.start_s, record.end_s, record.in_samples = start, end, self.units[0] == "samples"

    def _time(self, row: Row, column: str | None, unit: str) -> float | None:
        time = cell_number(row, column, self.decimal_comma)
        return round(time / 1000, 9) if time and unit == "milliseconds" else time


def _ordered_pairs(times: dict[str, list[float]]) -> Iterator[tuple[str, str]]:
    pairs = permutations(times, 2)
    return ((a, b) for a, b in pairs if all(0 <= x < y for x, y in zip(times[a], times[b], strict=True)))
