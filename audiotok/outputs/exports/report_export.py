"""The report, as an export. `to` is the page itself if it ends in .html, and otherwise a folder for report.html."""

import re
from typing import Any

import xxhash

from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.outputs.exports.base import Export
from audiotok.outputs.exports.output_folder import OutputFolder, foreign_file_error
from audiotok.store.versions import Version

_OUR_MARK = b'<meta name="audiotok"'
_DIGEST_TAG = re.compile(rb'<meta name="audiotok-xxh3" content="(\w+)">')


def _start_of(uri: str) -> bytes:
    with files.open_read(uri) as file:
        return file.read(200)


def _is_as_written(uri: str) -> bool:
    """Return True for a page of ours that has not been edited. One with no digest is taken to be unedited."""
    if _OUR_MARK not in _start_of(uri):
        return False
    with files.open_read(uri) as file:
        content = file.read()
    recorded = _DIGEST_TAG.search(content)
    return not recorded or recorded[1].decode() == xxhash.xxh3_128_hexdigest(content.replace(recorded[0], b"", 1))


def render_page(version: Version, identity: str = "") -> bytes:
    from audiotok.outputs.report.page import (
        render_report,  # a recipe is read without the templates and the codecs' decoders
    )

    return render_report(version, identity)


def write_page(version: Version, uri: str, identity: str = "") -> None:
    """Write a page that has no layout.json beside it. An export's carries its `identity`, and its own digest."""
    if files.path_type(uri) == "file" and not _is_as_written(uri):
        raise foreign_file_error(uri)
    content = render_page(version, identity)
    if identity:
        tag = f'<meta name="audiotok-xxh3" content="{xxhash.xxh3_128_hexdigest(content)}">'
        content = content.replace(b"\n", tag.encode() + b"\n", 1)
    with files.atomic_write(uri) as file:
        file.write(content)


class ReportExport(Export):
    def lack(self, contents: set[str]) -> str | None:
        return None

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        folder.draft("report.html").write_bytes(render_page(version))
        return {"summary": {"file": "report.html"}}

    @property
    def _is_page(self) -> bool:
        return self.to.lower().endswith((".html", ".htm"))

    def already_there(self, version: Version) -> dict[str, Any] | None:
        if not self._is_page:
            return super().already_there(version)
        if files.path_type(self.destination(version)) != "file":
            return None
        is_this = digest_of(self.identity(version)).encode() in _start_of(self.destination(version))
        return {"file": ""} if is_this else None

    def run(self, version: Version) -> dict[str, Any]:
        if not self._is_page:
            return super().run(version)
        write_page(version, self.destination(version), digest_of(self.identity(version)))
        return {"file": ""}
