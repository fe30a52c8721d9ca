"""Make Python start and end sooner. conftest.py puts this folder on the path of every process that a test starts."""

import atexit
import gc
import os
import sys


def collect_garbage_less_often():
    """Save a third of the time that it takes to import Prefect or torch and then exit.

    They make a million objects that stay alive. By default, Python searches those for cycles again and again during the
    import, and once more at exit.
    """
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.freeze)


def hand_over_if_worker():
    """If this process is a run's worker, let the fork server run it."""
    if sys.orig_argv[1:3] != ["-P", "-m"] or "AUDIOTOK_TEST_FORK_SERVER" not in os.environ:
        return
    module, *arguments = sys.orig_argv[3:]
    if module.startswith("audiotok.") and "worker" in module:
        import fork_server

        fork_server.hand_over(module, arguments)


if __name__ == "sitecustomize":  # Python's own import of it, at start-up
    collect_garbage_less_often()
    hand_over_if_worker()
