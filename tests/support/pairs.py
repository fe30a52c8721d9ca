"""The tests of preference pairs share these functions."""

import audiotok
from tests.support.corpus import dmel_of

DPO = [{"format": "dpo", "to": "out"}]


def packed(corpus, split=None):
    """Return each exported pair's prompt, and the names of the two files whose tokens it really holds."""
    paths = sorted(corpus.root.glob("*.wav"), reverse=True)
    names = {dmel_of(path).astype("<u2").tobytes(): path.name for path in paths}
    pairs = audiotok.open_pairs(corpus.root / "out", split)
    return [(pair["prompt"], names[pair["chosen"].tobytes()], names[pair["rejected"].tobytes()]) for pair in pairs]
