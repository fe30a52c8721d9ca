"""Send SIGKILL to runs at random times, and check the store after each. The command fails if any data is lost.

Usage: python -m benchmarks.kills [KILLS [SEED]]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.temporary_server import temporary_prefect_server


def main(folder: Path, kills: int = 100, seed: int = 0) -> None:
    # These are imported only after the environment names the server, since Prefect reads its settings on import.
    from tests.support.corpus import Corpus
    from tests.support.kills import kill_runs

    kill_counts = kill_runs(Corpus(folder), kills, seed)
    print(f"{kill_counts.total()} kills, and nothing lost: {dict(kill_counts)}")


if __name__ == "__main__":
    with temporary_prefect_server(), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
