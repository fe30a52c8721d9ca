"""The column names that are recognized in a user's table when the recipe's `columns` setting does not name them.

Reading a table uses them to find the audio, the caption, the speaker and the span (a start and an end time). The audio
export avoids them for its other columns, so that an export can be read back as a source.

Names are compared after `normalize_name`, so that differences such as capitals do not matter.
"""

import re

from audiotok.io.user_values import normalize_name

# Each of these tuples is in order of preference.
AUDIO_NAMES = (
    *("file_name", "filename", "file", "path", "audio", "audio_path", "wav", "audio_filepath"),
    *("audio_file", "audio_filename", "wav_file", "wav_filename", "wav_path", "file_path", "filepath"),
)
TEXT_NAMES = ("caption", "captions", "text", "sentence", "transcript", "transcription", "label", "cap", "prompt")
YOUTUBE_NAMES = ("youtube_id", "ytid")
SPEAKER_NAMES = ("speaker", "speaker_id", "client_id", "speaker_name", "spk")

NUMBERED_CAPTION = re.compile(r"caption_?(\d+)")

TIME_UNIT_BY_SUFFIX = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "seconds"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "milliseconds"),
    **dict.fromkeys(("sample", "samples"), "samples"),
}
# This matches a base word, then perhaps "time", then perhaps a unit: `start`, `start_time`, `endtime_(ms)`.
_TIME_COLUMN = re.compile(rf"(?P<base_word>[a-z]+?)(?:_?time)?(?:_?\(?({'|'.join(TIME_UNIT_BY_SUFFIX)})\)?)?")
_SPAN_WORDS = ("start", "begin", "onset", "offset", "end", "stop", "finish", "channel", "channel_selector")


def time_column_base_word(column: str) -> str | None:
    """Return a column's name without "time" and a unit, such as "start" for `start_time_ms`.

    A single word is returned whole. Return None if the name has any other form, as `speaker_id` does.
    """
    match = _TIME_COLUMN.fullmatch(normalize_name(column))
    return match["base_word"] if match else None


def is_span_column(column: str) -> bool:
    """Return True if a column with this name could be read as a row's start, end or channel."""
    word = time_column_base_word(column) or normalize_name(column)
    return word in _SPAN_WORDS


def is_recognized_column(column: str) -> bool:
    """Return True if a column with this name would have a special meaning, and not just be passed along."""
    name = normalize_name(column)
    recognized_names = (*AUDIO_NAMES, *TEXT_NAMES, *YOUTUBE_NAMES, *SPEAKER_NAMES, "group", "split")
    return name in recognized_names or bool(NUMBERED_CAPTION.fullmatch(name)) or is_span_column(column)
