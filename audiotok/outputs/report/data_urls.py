"""Encode audio and spectrograms as `data:` URLs, so that the report's page needs no other file."""

import base64
import io
import struct
import zlib

import numpy as np
import soundfile
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples

RATE_HZ = 24_000  # the sample rate of all audio in the report
_MIN_MP3_SAMPLES = RATE_HZ // 10

# The spectrogram's colours are interpolated between these RGB values, from quiet to loud.
_COLOURS = np.array([(8, 10, 32), (52, 28, 104), (160, 44, 118), (240, 112, 78), (252, 236, 170)])
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_BIT_DEPTH = 8
_PNG_PALETTE_COLOUR_TYPE = 3


def _data_url(mime_type: str, content: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"


def mp3_data_url(samples: Samples) -> str:
    """Encode mono samples at RATE_HZ as MP3, which every browser plays. Very short audio is padded with silence.

    The bitrate is the highest, so that any loss that a listener hears comes from the dataset's codec and not from MP3.
    """
    missing_samples = max(_MIN_MP3_SAMPLES - len(samples), 0)
    padded = np.pad(samples.clip(-1, 1), (0, missing_samples))
    file = io.BytesIO()
    soundfile.write(file, padded, RATE_HZ, format="MP3", bitrate_mode="CONSTANT", compression_level=0.2)
    return _data_url("audio/mpeg", file.getvalue())


def mel_data_url(image: NDArray[np.uint8]) -> str:
    """Encode a mel spectrogram [bands, frames] as a colour PNG, with the lowest band at the bottom."""
    height, width = image.shape
    # The three zeros choose the standard compression, the standard filters and no interlacing.
    # The format is two big-endian uint32 values, and then five single bytes.
    header = struct.pack(">IIBBBBB", width, height, _PNG_BIT_DEPTH, _PNG_PALETTE_COLOUR_TYPE, 0, 0, 0)
    rows = np.pad(image[::-1], ((0, 0), (1, 0)))  # Each row starts with a 0, which means that it is not filtered.
    chunks = [
        _png_chunk(b"IHDR", header),
        _png_chunk(b"PLTE", _palette().tobytes()),
        _png_chunk(b"IDAT", zlib.compress(rows.tobytes())),
        _png_chunk(b"IEND", b""),
    ]
    return _data_url("image/png", _PNG_SIGNATURE + b"".join(chunks))


def _palette() -> NDArray[np.uint8]:
    """Return the RGB colour of each pixel value, as an array [256, 3]."""
    colour_positions = np.linspace(0, 255, len(_COLOURS))
    channels = [np.interp(range(256), colour_positions, channel) for channel in _COLOURS.T]
    return np.stack(channels, axis=1).astype(np.uint8)


def _png_chunk(chunk_type: bytes, content: bytes) -> bytes:
    """Return one chunk of a PNG file: its length, type, content and CRC. The numbers are big-endian uint32."""
    length = struct.pack(">I", len(content))
    checksum = struct.pack(">I", zlib.crc32(chunk_type + content))
    return length + chunk_type + content + checksum
