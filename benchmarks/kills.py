"""Kill runs with SIGKILL at seeded random moments, and check the store after each. It fails if anything is lost.

Usage: python -m benchmarks.kills [KILLS [SEED]]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.serving import own_server

if __name__ == "__main__":
    with own_server(), tempfile.TemporaryDirectory() as folder:
        from tests.support.corpus import Corpus
        from tests.support.kills import kill_runs

        met = kill_runs(Corpus(Path(folder)), *map(int, sys.argv[1:] or [100]))
        print(f"{met.total()} kills, and nothing lost: {dict(met)}")
