"""The `report` export, which writes the HTML report on a version of a dataset.

If `to` ends in .html or .htm, it names the page itself. Otherwise it names a folder, which gets `report.html` and, like
any export's folder, a `layout.json`. A page by itself has no layout.json, so it carries two <meta> tags instead. One
holds its identity, which is a hash of the version and the options. The other holds a hash of the page's own bytes.

That second hash is called its digest. A version is one immutable snapshot of a dataset.
"""

import re
from collections.abc import Sequence
from typing import Any

import xxhash

from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.outputs.exports.base import Export
from audiotok.outputs.exports.output_folder import OutputFolder, foreign_file_error
from audiotok.store.versions import Version

_IDENTITY_TAG_START = b'<meta name="audiotok"'
_DIGEST_TAG = re.compile(rb'<meta name="audiotok-xxh3" content="(\w+)">')
_HEAD_BYTES = 200  # enough to hold the identity tag


def _read_head(uri: str) -> bytes:
    with files.open_read(uri) as file:
        return file.read(_HEAD_BYTES)


def _is_unedited_report(uri: str) -> bool:
    """Return True if audiotok wrote this page and nobody has edited it. A page with no digest counts as unedited."""
    if _IDENTITY_TAG_START not in _read_head(uri):
        return False
    with files.open_read(uri) as file:
        content = file.read()
    match = _DIGEST_TAG.search(content)
    if not match:
        return True
    recorded_digest = match[1].decode()
    content_without_tag = content.replace(match[0], b"", 1)
    return recorded_digest == xxhash.xxh3_128_hexdigest(content_without_tag)


def render_page(version: Version, identity: str = "", earlier_uris: Sequence[str] = ()) -> bytes:
    """Return the report's HTML, with `identity` in a <meta> tag.

    Audio that has not changed is copied from the first of the `earlier_uris` at which there is a page.
    """
    # This import is late so that reading a recipe does not load Jinja or the codecs' decoders.
    from audiotok.outputs.report.page import render_report

    for uri in earlier_uris:
        if files.path_type(uri) == "file":
            with files.open_read(uri) as file:
                return render_report(version, identity, file.read())
    return render_report(version, identity)


def write_page(version: Version, uri: str, identity: str = "", earlier_uris: Sequence[str] = ()) -> None:
    """Write the report as a single page. Raise if `uri` is a file that the user wrote or edited.

    An export passes its `identity`. The page then also gets a digest of its bytes, by which later edits are detected.
    """
    if files.path_type(uri) == "file" and not _is_unedited_report(uri):
        raise foreign_file_error(uri)
    content = render_page(version, identity, earlier_uris or [uri])
    if identity:
        digest_tag = f'<meta name="audiotok-xxh3" content="{xxhash.xxh3_128_hexdigest(content)}">'
        content = content.replace(b"\n", digest_tag.encode() + b"\n", 1)  # at the end of the first line
    with files.atomic_write(uri) as file:
        file.write(content)


class ReportExport(Export):
    """The export of the HTML report, as a single page or as a folder."""

    @property
    def takes_clips(self) -> bool:
        return False

    def lack(self, contents: set[str]) -> str | None:
        """Return None, which means that nothing is missing. Any version has a report."""
        return None

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Write the report as report.html in the export's folder. A single page is written by `run` instead."""
        earlier_uris = [f"{destination}/report.html" for destination in self._recent_destinations(version)]
        folder.draft("report.html").write_bytes(render_page(version, earlier_uris=earlier_uris))
        return {"summary": {"file": "report.html"}}

    def _recent_destinations(self, version: Version) -> list[str]:
        """Return where this version's report and the previous one's go. They differ if `to` has "{version}"."""
        return [self.destination(version), self.to.replace("{version}", str(version.number - 1))]

    @property
    def _is_single_page(self) -> bool:
        return self.to.lower().endswith((".html", ".htm"))

    def already_there(self, version: Version) -> dict[str, Any] | None:
        """Return the export's summary if the destination already holds this version's report, or else None."""
        if not self._is_single_page:
            return super().already_there(version)
        uri = self.destination(version)
        if files.path_type(uri) != "file":
            return None
        identity_hash = digest_of(self.identity(version))
        is_up_to_date = identity_hash.encode() in _read_head(uri)
        return {"file": ""} if is_up_to_date else None  # `file` is relative to `to`, which is the page itself.

    def run(self, version: Version) -> dict[str, Any]:
        """Write the report and return its summary, in which `file` is the page's path relative to `to`."""
        if not self._is_single_page:
            return super().run(version)
        identity_hash = digest_of(self.identity(version))
        write_page(version, self.destination(version), identity_hash, self._recent_destinations(version))
        return {"file": ""}
