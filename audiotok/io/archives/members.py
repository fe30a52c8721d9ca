"""The description of an archive's member, and the rules for members that the tar and zip readers share."""

from typing import NamedTuple

from audiotok.errors import BadInput

MAX_MEMBER_BYTES = 2 << 30


class ArchiveMember(NamedTuple):
    """One file inside a tar or a zip."""

    name: str
    # Where the member is in the archive: `tar:OFFSET:SIZE`, or `zip:OFFSET:SIZE:COMPRESSED_SIZE:METHOD:CRC`.
    cell: str
    error: BadInput | None = None  # Why the member cannot be read, or None if it can.


class TruncatedArchive(Exception):
    """The rest of an archive cannot be read. All the members that were listed before this point are complete."""

    def __init__(self, cause: str, name: str = "", reason: str = "truncated") -> None:
        super().__init__(cause)
        self.name = name  # The member in which the archive breaks off, or "" if that is not known.
        self.error = BadInput(reason, f"{cause}, so all from there on is left out")


def size_limit_error(size: int) -> BadInput | None:
    """Return the error for a member of `size` uncompressed bytes, or None if that is within the limit."""
    if size <= MAX_MEMBER_BYTES:
        return None
    return BadInput("too_large", f"it unpacks to {size:,} bytes; the limit is {MAX_MEMBER_BYTES >> 30} GiB")


def normalize_member_name(name: str) -> str:
    """Return the name with forward slashes, and without any leading `/` or `./`."""
    name = name.replace("\\", "/")
    while name.startswith(("/", "./")):
        name = name.partition("/")[2]
    return name


def is_hidden(name: str) -> bool:
    """Return True for a hidden file or a file in a hidden folder, such as the `._` and `__MACOSX` files of macOS."""
    if name.startswith("__MACOSX/"):
        return True
    if "/." not in f"/{name}":  # The fast path for nearly every member.
        return False
    return any(component.startswith(".") and component != ".." for component in name.split("/"))
