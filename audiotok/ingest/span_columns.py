"""Read a row's span and channel from its cells. A span is the part of a recording between a start and an end time.

`span_detection.py` decides which columns hold them. A record is the common form to which a row is converted.
"""

from dataclasses import dataclass
from decimal import Decimal

from audiotok.ingest.cells import Row, cell_number, cell_text, malformed_row
from audiotok.ingest.record import Record

CHANNEL_BY_LETTER = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_CHANNEL_LIMIT = 1000
_TIME_DECIMALS = 9  # Rounding to nanoseconds removes the noise of float arithmetic, which would end up in clips' ids.


def normalize_channel(cell: str) -> str:
    """Return a channel cell in lower case, without the ".0" that pandas adds to integers in a column with gaps."""
    return cell.strip().lower().removesuffix(".0")


@dataclass
class SpanColumns:
    """The columns that give each row's span and channel. A column that the table does not have is None.

    At most one of `end` and `duration` is set. The values of the fields, in this order, are part of a cache key.
    """

    start: str | None = None
    end: str | None = None
    duration: str | None = None
    # The unit of the start, and the unit of the end or duration: "seconds", "milliseconds" or "samples".
    units: tuple[str, str] = ("seconds", "seconds")
    decimal_comma: bool = False  # the table writes 1.5 as 1,5
    channel: str | None = None
    first_channel: int = 0  # the number that the table gives to the first channel: 0 or 1

    def describe_times(self) -> str | None:
        """Return a phrase such as "start to end, in seconds" to show to the user, or None if rows have no spans."""
        if not self.start:
            return None
        if self.end:
            return f"{self.start} to {self.end}, in {self.units[0]}"
        return f"{self.start} for {self.duration or 'the rest'}, in {self.units[0]}"

    def fill_record(self, record: Record, row: Row) -> None:
        """Set a record's channel, start and end from a row. The times are in seconds, unless `in_samples` is set.

        Raise BadInput for an unknown channel, a time that is not a number, an end with no start, or an empty span.
        """
        if self.channel:
            channel_cell = normalize_channel(cell_text(row, self.channel))
            if channel_cell:
                record.channel = self._parse_channel(channel_cell)
        if not self.start:
            return

        start_unit, end_unit = self.units
        start = self._read_time(row, self.start, start_unit)
        end_or_duration = self._read_time(row, self.end or self.duration, end_unit)
        if start is None:
            if self.end and end_or_duration is not None:
                raise malformed_row(f"{self.end} is filled, but {self.start} is empty")
            return  # A duration with no start only describes the whole file.

        end = end_or_duration
        if self.duration and end_or_duration is not None:
            end = round(start + end_or_duration, _TIME_DECIMALS)
        if start < 0 or (end is not None and end <= start):
            raise malformed_row(f"the span from {start:g} s to {end} s holds no audio")
        record.start_s = start
        record.end_s = end
        record.in_samples = start_unit == "samples"

    def _parse_channel(self, cell: str) -> int:
        """Return the index, counted from 0, of the channel that a cell such as "1", "b" or "left" means."""
        if cell in CHANNEL_BY_LETTER:
            return CHANNEL_BY_LETTER[cell]
        if cell.isdecimal():
            number = Decimal(cell)  # `int` refuses a string of thousands of digits, but `Decimal` reads any length.
            if self.first_channel <= number < _CHANNEL_LIMIT:
                return int(number) - self.first_channel
        raise malformed_row(f"{self.channel} should be a number from {self.first_channel}, or A or B")

    def _read_time(self, row: Row, column: str | None, unit: str) -> float | None:
        """Return a cell's time in seconds, or None if it is empty. A time in samples is returned as it is."""
        time = cell_number(row, column, self.decimal_comma)
        if time and unit == "milliseconds":
            return round(time / 1000, _TIME_DECIMALS)
        return time
