"""One worker process, from both ends.

A worker is a fresh interpreter, not a `multiprocessing` child: it must not fork a threaded flow or import the
user's main script again, it needs its thread limits set before NumPy loads, and its death must cost only its own job.
"""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import IO, Any, NoReturn, TypeVar

T = TypeVar("T")
ReportProgress = Callable[[int], object]
Work = Callable[[str, ReportProgress], T]  # takes the worker's device, and a way to report how many inputs are finished

REPORT_SECONDS = 0.25  # a message for each clip would cost the flow more than all else that it does for one
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class WorkerDied(RuntimeError):
    def __init__(self, status: int, last_words: str, finished: int | None) -> None:
        super().__init__(status, last_words, finished)
        self.status, self.last_words, self.finished = status, last_words, finished

    def __str__(self) -> str:
        how = f"was ended by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        return f"A worker {how}. If memory is short, set `workers` lower in the recipe. {self.last_words}".strip()


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


class WorkerProcess:
    """Starts its process on first use, and again after a death."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False
        self._lock = threading.Lock()

    def call(self, work: Work[T], report: ReportProgress) -> T:
        process = self._running()
        assert process.stdin
        assert process.stdout
        try:
            self._count.truncate(0)
            _send(process.stdin, work)
            while (message := pickle.load(process.stdout))[0] == "finished":
                report(message[1])
        except (BrokenPipeError, EOFError, ValueError, pickle.UnpicklingError):
            if self._stopped:
                raise InterruptedError("The run has ended.") from None
            process.kill()
            status = process.wait()
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 300, 0))
            count = os.pread(self._count.fileno(), 8, 0)
            finished = int.from_bytes(count) if count else None
            raise WorkerDied(status, self._log.read().decode(errors="replace"), finished) from None
        if message[0] == "raised":
            if self.device != "cpu":  # after an error, CUDA fails all that the same process asks of it
                self.restart()
            raise message[1]
        result: T = message[1]
        return result

    def restart(self) -> None:
        with self._lock:
            self._end()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._end()

    def _end(self) -> None:
        if self._process is not None:
            self._process.kill()
            with suppress(BrokenPipeError), self._process:  # closes the pipes and waits
                pass

    def _running(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._stopped:
                raise InterruptedError("The run has ended.")
            if self._process is None or self._process.poll() is not None:
                self._end()
                self._log = tempfile.TemporaryFile()  # noqa: SIM115  decoders chatter, which would break up the bars
                self._count = tempfile.TemporaryFile()  # noqa: SIM115  the last report, which outlives a crash
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, self.device, str(self._count.fileno())],
                    pass_fds=[self._count.fileno()],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env=os.environ
                    | dict.fromkeys(_THREAD_LIMITS, "1")
                    | {"TOKENIZERS_PARALLELISM": "false", "PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # Ctrl-C is for the flow, which then stops its workers
                )
            return self._process


@cache
def _use_card(device: str) -> None:
    """Make the worker's own card torch's current one. Otherwise every worker would also hold memory on GPU 0."""
    if device.startswith("cuda:"):
        import torch

        if torch.cuda.is_available():
            torch.cuda.set_device(device)


def _serve(device: str, count_file: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[Work[Any]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        except EOFError:
            _clear_up()
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
            os._exit(1)

    reported_at = 0.0

    def report(count: int) -> None:
        nonlocal reported_at
        os.pwrite(count_file, count.to_bytes(8), 0)
        if time.monotonic() - reported_at > REPORT_SECONDS:
            reported_at = time.monotonic()
            _send(replies, ("finished", count))

    threading.Thread(target=listen, daemon=True).start()
    with suppress(BrokenPipeError):
        while True:
            work = requests.get()
            try:
                _use_card(device)
                _send(replies, ("returned", work(device, report)))
            except Exception as error:  # noqa: BLE001  raised again at the other end
                _send(replies, ("raised", _portable(error)))
    _clear_up()


def _clear_up() -> NoReturn:
    """The flow is gone, even by kill -9. Becoming another program ends the job, which may be filling the stash."""
    program = "from audiotok.io.scratch import *; remove_abandoned(SHARED_MEMORY)"
    os.execv(sys.executable, [sys.executable, "-P", "-c", program])


def _portable(error: Exception) -> Exception:
    where = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except (pickle.PickleError, AttributeError, TypeError):
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the worker:\n{where}")
    return error


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
