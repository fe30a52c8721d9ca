"""What a walk through an archive gives."""

from typing import NamedTuple

from audiotok.errors import BadInput

MAX_MEMBER_BYTES = 2 << 30


class ArchiveMember(NamedTuple):
    name: str
    cell: str  # where it lies: "tar" or "zip", its offset, its size, and for a zip how it is packed
    error: BadInput | None = None  # why it cannot be read


class TruncatedArchive(Exception):
    """The archive goes no further. All members so far were whole."""

    def __init__(self, why: str, name: str = "", reason: str = "truncated") -> None:
        super().__init__(why)
        self.name = name  # of the member at fault, if that is known
        self.error = BadInput(reason, f"{why}, so all from there on is left out")


def size_limit_error(size: int) -> BadInput | None:
    if size <= MAX_MEMBER_BYTES:
        return None
    return BadInput("too_large", f"it unpacks to {size:,} bytes; the limit is {MAX_MEMBER_BYTES >> 30} GiB")


def normalize_member_name(name: str) -> str:
    name = name.replace("\\", "/")
    while name.startswith(("/", "./")):
        name = name.partition("/")[2]
    return name


def is_hidden(name: str) -> bool:
    """Such as the `._` files and `__MACOSX` folder that macOS adds."""
    return name.startswith("__MACOSX/") or (
        "/." in f"/{name}" and any(it[:1] == "." and it != ".." for it in name.split("/"))
    )
