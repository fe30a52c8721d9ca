"""Find the folder in which a glob pattern starts to search."""

import posixpath
import re

from audiotok.io import files


def glob_root(pattern: str) -> str:
    """Return the folder above a glob pattern's first wildcard, or the path itself if it is an existing folder.

    For example, `/data/train/clip_*/audio.wav` gives `/data/train`.
    """
    if files.path_type(pattern) == "directory":
        return pattern
    before_wildcard = re.split(r"[*?\[]", pattern)[0]
    return posixpath.dirname(before_wildcard)
