"""Kaldi and Lhotse may give audio as a shell command. None is ever run: it is read, if it only decodes one file."""

import posixpath
import re
import shlex

from audiotok.errors import BadInput
from audiotok.ingest.cells import MEDIA_SUFFIXES
from audiotok.io.user_values import short_repr

# The options that leave a file's sound as it is, but for its rate or width; and the one that picks a channel.
_PLAIN = {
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


def parse_decode_command(command: str) -> tuple[str, int | None]:
    try:
        program, *words = shlex.split(command)
    except ValueError:
        program, words = "", []
    named = [word for word in words if word.lower().endswith(MEDIA_SUFFIXES)]
    plain = _PLAIN.get(posixpath.basename(program))
    if plain is not None and len(named) == 1 and not re.search(r"[$`*?;&|<>]|^-", named[0]):
        options, option = "".join(f"{word} " for word in words if word != named[0]), re.compile(rf"(?:{plain}|-) ")
        if not option.sub("", options):
            given = {key: int(it) for found in option.finditer(options) for key, it in found.groupdict().items() if it}
            return named[0], given["from_1"] - 1 if "from_1" in given else given.get("from_0")
    raise BadInput(
        "shell_command", f"commands are never run, and this does more than decode a file: {short_repr(command)}"
    )
