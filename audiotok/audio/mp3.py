"""Whether an MP3's frames are what its first one says. libsndfile stops in silence where they are not."""

import re
from functools import lru_cache
from typing import BinaryIO

from audiotok.audio.containers import read_at

_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_READ_BYTES, _SEARCH_BYTES = 1 << 20, 16 << 20
_FRAMES_IN_A_ROW = 4  # so many are no chance pattern in a cover picture


@lru_cache(1024)
def _frame(header: bytes) -> tuple[int, tuple[int, bool]]:
    """A frame's length, or 0 for no frame; and its rate, and whether it is mono."""
    if len(header) < 4 or not _SYNC.match(header) or header[2] & 12 == 12:
        return 0, (0, False)
    version = header[1] >> 3 & 3  # 3 for MPEG-1, 2 for MPEG-2, 0 for MPEG-2.5
    rate_hz = (44_100, 48_000, 32_000)[header[2] >> 2 & 3] // {3: 1, 2: 2, 0: 4}[version]
    length = (144_000 if version == 3 else 72_000) * _KILOBITS[version == 3][header[2] >> 4] // rate_hz
    return length and length + (header[2] >> 1 & 1), (rate_hz, header[3] >> 6 == 3)


def _start(file: BinaryIO) -> int:
    tag = read_at(file, 0, 10)
    return 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1])) if tag[:3] == b"ID3" else 0


def stated_frames(file: BinaryIO) -> int | None:
    """By a first frame that is a Xing or Info frame; 0 if that gives no count."""
    first = read_at(file, _start(file), 56)
    if not (found := re.search(rb"Xing|Info", first[:44])):
        return None
    return int.from_bytes(first[found.end() + 4 :][:4]) * (int.from_bytes(first[found.end() :][:4]) & 1)


def is_regular(file: BinaryIO, stated: int) -> bool:
    """One run of like frames, and no longer than stated. It may be shorter, and junk may follow."""
    offset, count, length = _start(file), 0, 1
    kind = _frame(read_at(file, offset + _frame(read_at(file, offset, 4))[0], 4))[1]
    while length:
        part, at = read_at(file, offset, _READ_BYTES + 4), 0
        while at < _READ_BYTES:
            length, its_kind = _frame(part[at : at + 4])
            if not (length := length * (its_kind == kind or not count)):
                break
            at, count = at + length, count + 1
        offset += at
    return not (0 < stated < count - 2 or _has_frames(read_at(file, offset, _SEARCH_BYTES)))


def _has_frames(content: bytes) -> bool:
    for found in _SYNC.finditer(content):
        at = found.start()
        if all(at < (at := at + _frame(content[at : at + 4])[0]) for _ in range(_FRAMES_IN_A_ROW)):
            return True
    return False
