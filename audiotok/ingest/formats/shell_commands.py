"""Find the audio file in a shell command such as `flac -c -d -s a.flac`, without running the command.

Kaldi and Lhotse manifests may give such a command in place of a path. If the command only decodes one file, audiotok
decodes that file itself. Any other command is rejected.
"""

import posixpath
import re
import shlex

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.errors import BadInput
from audiotok.io.user_values import short_repr

# For each program, a regular expression for the options that are allowed. They change at most the sample rate or the
# bit depth, mix down to mono, or select a channel. A channel is captured as `from_0` or `from_1`, according to where
# the program starts counting.
_ALLOWED_OPTIONS = {
    "cat": "",
    "flac": r"-[cdsf]+|--(silent|totally-silent|stdout|decode)",
    "sph2pipe": r"-f (wav|rif)|-p|-c (?P<from_1>[12])",
    "sox": r"-t (wav|flac|mp3|ogg|sph)|-[rb] ?\d+k?|-c ?1|-e signed(-integer)?|-[qD]|-V\d?|rate \d+k?|channels 1"
    r"|remix (?P<from_1>[1-9]\d?)",
    "ffmpeg": r"-(i|y|vn|nostdin|hide_banner)|-(threads|ar|ab) \d+k?|-ac 1|-f wav|-(v|loglevel) \w+|pipe:1?"
    r"|-(acodec|c:a) pcm_s16le|(-map_channel 0\.0\.|-af pan=mono\|c0=c)(?P<from_0>\d\d?)",
    "lame": r"--(decode|quiet|silent)",
    "mpg123": r"-[qw]",
    "opusdec": r"--(quiet|force-wav)|--rate \d+",
}
# A word that the shell would expand or split, or that the program would read as an option.
_NOT_A_LITERAL_PATH = re.compile(r"[$`*?;&|<>]|^-")


def parse_decode_command(command: str) -> tuple[str, int | None]:
    """Return the file that a command decodes, and the channel that it selects (counted from 0), if any.

    Raise BadInput if the command does anything else.
    """
    try:
        program, *arguments = shlex.split(command)
    except ValueError:  # The command is empty, or a quote is not closed.
        raise _unsupported_command(command) from None

    allowed_options = _ALLOWED_OPTIONS.get(posixpath.basename(program))
    paths = [argument for argument in arguments if argument.lower().endswith(MEDIA_SUFFIXES)]
    if allowed_options is None or len(paths) != 1 or _NOT_A_LITERAL_PATH.search(paths[0]):
        raise _unsupported_command(command)
    path = paths[0]

    # Each option is followed by a space. A lone "-" means standard output, and is always allowed.
    options = "".join(f"{argument} " for argument in arguments if argument != path)
    option_pattern = re.compile(rf"(?:{allowed_options}|-) ")
    # Delete every allowed option. Whatever is left is not allowed.
    unknown_options = option_pattern.sub("", options)
    if unknown_options:
        raise _unsupported_command(command)
    return path, _selected_channel(options, option_pattern)


def _selected_channel(options: str, option_pattern: re.Pattern[str]) -> int | None:
    """Return the channel that the options select, counted from 0. If several options select one, the last wins.

    `option_pattern` matches one option. It captures a channel as `from_0` or `from_1`, by where the program starts
    counting.
    """
    channel = None
    for match in option_pattern.finditer(options):
        captured = match.groupdict()
        if captured.get("from_1"):
            channel = int(captured["from_1"]) - 1
        elif captured.get("from_0"):
            channel = int(captured["from_0"])
    return channel


def _unsupported_command(command: str) -> BadInput:
    detail = f"commands are never run, and this does more than decode a file: {short_repr(command)}"
    return BadInput("shell_command", detail)
