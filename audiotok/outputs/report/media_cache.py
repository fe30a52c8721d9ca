"""Reuse the audio and spectrograms of an earlier report, since decoding tokens takes most of a report's time.

The earlier page itself is the cache. Its footer has an index, with a `KEY:HASH` entry for each `data:` URL. KEY is a
hash of everything that the URL was made from, and HASH is a hash of the URL itself. So a URL that was edited or damaged
is not found, and is made again.
"""

import re
from collections.abc import Callable

import xxhash

from audiotok.io.digests import digest_of
from audiotok.version import __version__

# Users' text cannot match these patterns, because the page escapes its quotation marks.
_DATA_URL = re.compile(rb' src="(data:[a-z/]+;base64,[A-Za-z0-9+/=]+)"')
_INDEX = re.compile(rb' data-media="([0-9a-f: ]*)"')


class MediaCache:
    """The `data:` URLs of an earlier page, and those of the page that is being made."""

    def __init__(self, earlier_page: bytes = b"") -> None:
        url_by_hash = {_hash_url(url.decode()): url.decode() for url in _DATA_URL.findall(earlier_page)}
        self._earlier_urls: dict[str, str] = {}  # by key
        self._used_urls: dict[str, str] = {}  # by key
        for entry in b" ".join(_INDEX.findall(earlier_page)).decode().split():
            key, _, url_hash = entry.partition(":")
            if url_hash in url_by_hash:
                self._earlier_urls[key] = url_by_hash[url_hash]

    def get_or_make(self, inputs: object, make_url: Callable[[], str | None]) -> str | None:
        """Return the URL that was made from `inputs`, which is a JSON value. If there is none, call `make_url`."""
        key = digest_of(__version__, inputs)
        url = self._used_urls.get(key) or self._earlier_urls.get(key) or make_url()
        if url:
            self._used_urls[key] = url
        return url

    def index(self) -> str:
        """Return the index of the URLs that this page uses, as `KEY:HASH` entries with spaces between them."""
        return " ".join(f"{key}:{_hash_url(url)}" for key, url in self._used_urls.items())


def _hash_url(url: str) -> str:
    return xxhash.xxh3_128_hexdigest(url.encode())
