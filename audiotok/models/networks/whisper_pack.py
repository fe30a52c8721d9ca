"""Lay the log-mel features of several of Whisper's windows end to end, as the input of one pass of the encoder.

A *window* is 30 s, of which the end is usually padding. A *frame* is one row of the log-mel features. A *position* is
one row of the encoder's sequence, and covers two frames. The encoder keeps only some positions of the padding. A kept
position is *dense* if it stands only for itself, and *sparse* if it also stands for its dropped neighbours.

All frames of the padding are equal. So a window's features may stop a few frames into the padding, and the convolutions
run only on those. Their second-to-last output then stands for all the remaining positions, except the very last.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from audiotok.models.networks.transfers import allocate_host_buffer

FRAMES_PER_POSITION = 2  # The encoder's convolutions halve the rate of the log-mel frames.
DENSE_PADDING_POSITIONS = 50  # The first second of padding after the audio is kept in full.
_GAP_FRAMES = FRAMES_PER_POSITION  # rows of zeros after each window, which serve as the convolutions' padding


class LogMel(NamedTuple):
    """One window's features [frames, bands], of which the first `audio_frames` are not padding."""

    features: Tensor | NDArray[np.float32]
    audio_frames: int


class WindowPack(NamedTuple):
    """The encoder's input for several windows. All of it is on the host."""

    features: Tensor  # [frames, bands]
    gap_frames: NDArray[np.int64]  # the rows of `features` that lie between windows
    # For each kept position of each window: its row in the convolutions' output, and its position in its window.
    kept_rows: NDArray[np.int64]  # [2, kept positions]
    kept_counts: NDArray[np.int64]  # for each window
    dense_counts: NDArray[np.int64]  # for each window, how many of its kept positions are dense


def pack_windows(windows: Sequence[LogMel], position_count: int, stride: int, device: torch.device) -> WindowPack:
    """Return the pack of some windows, which each have `position_count` positions.

    Of every `stride` positions of the later padding, only the middle one is kept.
    """
    frame_counts = np.array([len(window.features) for window in windows])
    first_frames = np.cumsum(frame_counts + _GAP_FRAMES) - frame_counts - _GAP_FRAMES
    bands = windows[0].features.shape[1]
    features = allocate_host_buffer(int((frame_counts + _GAP_FRAMES).sum()) * bands, device).view(-1, bands)
    host_features = features.numpy()
    gap_frames = np.add.outer(first_frames + frame_counts, np.arange(_GAP_FRAMES)).ravel()
    host_features[gap_frames] = 0

    kept_rows = []
    dense_counts = []
    for window, first_frame, frame_count in zip(windows, first_frames, frame_counts, strict=True):
        host_features[first_frame : first_frame + frame_count] = window.features
        positions, dense_count = _choose_positions(position_count, window.audio_frames, stride)
        last_row = frame_count // FRAMES_PER_POSITION - 1
        rows = np.where(positions == position_count - 1, last_row, np.minimum(positions, last_row - 1))
        kept_rows.append(np.stack([first_frame // FRAMES_PER_POSITION + rows, positions]))
        dense_counts.append(dense_count)
    kept_counts = np.array([rows.shape[1] for rows in kept_rows])
    return WindowPack(features, gap_frames, np.concatenate(kept_rows, axis=1), kept_counts, np.array(dense_counts))


def _choose_positions(position_count: int, audio_frames: int, stride: int) -> tuple[NDArray[np.int64], int]:
    """Return the positions of a window that the encoder keeps, and how many of the first ones are dense."""
    if stride == 1:
        return np.arange(position_count), position_count
    audio_positions = math.ceil(audio_frames / FRAMES_PER_POSITION)
    sparse_count = max(position_count - audio_positions - DENSE_PADDING_POSITIONS, 0) // stride
    dense_count = position_count - sparse_count * stride
    sparse_positions = np.arange(dense_count + stride // 2, position_count, stride)
    return np.concatenate([np.arange(dense_count), sparse_positions]), dense_count
