"""The report, as an export. `to` is the page itself if it ends in .html, and otherwise a folder for report.html."""

from typing import Any

from audiotok.exports.base import Export
from audiotok.exports.folder import Folder, not_ours
from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.store.versions import Version

_OUR_MARK = b'<meta name="audiotok"'


def _start_of(uri: str) -> bytes:
    with files.reading(uri) as file:
        return file.read(200)


def write_page(version: Version, uri: str, identity: str = "") -> None:
    from audiotok.report.page import render  # a recipe is read without the templates and the codecs' decoders

    if files.kind(uri) == "file" and _OUR_MARK not in _start_of(uri):
        raise not_ours(uri)
    page = render(version, identity)
    with files.writing(uri) as file:
        file.write(page)


class Report(Export):
    def lack(self, contents: set[str]) -> str | None:
        return None

    def write(self, version: Version, folder: Folder) -> dict[str, Any]:
        write_page(version, str(folder.draft("report.html")))
        return {"summary": {"file": "report.html"}}

    @property
    def _is_page(self) -> bool:
        return self.to.lower().endswith((".html", ".htm"))

    def already_there(self, version: Version) -> dict[str, Any] | None:
        if not self._is_page:
            return super().already_there(version)
        if files.kind(self.destination(version)) != "file":
            return None
        is_this = digest_of(self.identity(version)).encode() in _start_of(self.destination(version))
        return {"file": ""} if is_this else None

    def run(self, version: Version) -> dict[str, Any]:
        if not self._is_page:
            return super().run(version)
        write_page(version, self.destination(version), digest_of(self.identity(version)))
        return {"file": ""}
