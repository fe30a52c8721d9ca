"""Sound and pictures as `data:` URLs."""

import base64
import io
import struct
import zlib

import numpy as np
import soundfile
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples

RATE_HZ = 24_000
_COLOURS = np.array([(8, 10, 32), (52, 28, 104), (160, 44, 118), (240, 112, 78), (252, 236, 170)])  # quiet to loud


def _url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def mp3_data_url(samples: Samples) -> str:
    """MP3, which every browser plays, at its highest rate so that what one hears is the codec's loss."""
    file = io.BytesIO()
    padded = np.pad(samples.clip(-1, 1), (0, max(RATE_HZ // 10 - len(samples), 0)))
    soundfile.write(file, padded, RATE_HZ, format="MP3", bitrate_mode="CONSTANT", compression_level=0.2)
    return _url("audio/mpeg", file.getvalue())


def mel_data_url(image: NDArray[np.uint8]) -> str:
    """A PNG with a palette, and the lowest band at the bottom."""

    def chunk(name: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    stops = np.linspace(0, 255, len(_COLOURS))
    palette = np.stack([np.interp(range(256), stops, channel) for channel in _COLOURS.T], axis=1).astype(np.uint8)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", image.shape[1], len(image), 8, 3, 0, 0, 0),
        b"PLTE": palette.tobytes(),
        b"IDAT": zlib.compress(np.pad(image[::-1], ((0, 0), (1, 0))).tobytes()),  # each row leads with filter 0
        b"IEND": b"",
    }
    return _url("image/png", b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks, chunks.values())))
