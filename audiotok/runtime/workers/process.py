"""Start a worker process and call functions in it. This file holds both the parent's side and the worker's side.

A worker is a fresh Python interpreter that runs this module, and not a `multiprocessing` child, for these reasons:

- The parent has threads, so it must not be forked.
- The user's main script must not be imported again.
- Thread limits must be set before NumPy loads.
- A worker's death must cost only its own job.

The parent writes a pickled function to the worker's standard input. The worker answers on its standard output with
pickled pairs: any number of ("progress", count), and then either ("returned", value) or ("raised", exception).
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
ReportProgress = Callable[[int], object]  # takes the number of inputs that are finished so far
Work = Callable[[str, ReportProgress], T]  # a function for a worker to call with its device and a progress callback

# This is the shortest time between progress messages. A message for every clip would be the parent's largest cost.
REPORT_SECONDS = 0.25
_THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_PROGRESS_BYTES = 8  # the size of the one integer in a worker's progress file
_LOG_TAIL_BYTES = 300  # how much of a dead worker's log goes into the error message
_STDOUT_FD = 1
_STDERR_FD = 2


class WorkerDied(RuntimeError):
    """A worker process ended while it was running a job."""

    def __init__(self, status: int, log_tail: str, finished_count: int | None) -> None:
        super().__init__(status, log_tail, finished_count)  # passing the arguments on lets the error be pickled
        self.status = status  # the exit status, or minus the number of the signal that ended the process
        self.log_tail = log_tail  # the end of what the worker printed
        self.finished_count = finished_count  # how many inputs it had finished, or None if it never reported

    def __str__(self) -> str:
        how = f"was ended by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        return f"A worker {how}. If memory is short, set `workers` lower in the recipe. {self.log_tail}".strip()


def _send(pipe: IO[bytes], message: object) -> None:
    """Write one pickled message to a pipe, and flush it so that the other process gets it at once."""
    pipe.write(pickle.dumps(message))
    pipe.flush()


class WorkerProcess:
    """The parent's side of one worker process. The process starts on first use, and starts again if it has died."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False
        self._lock = threading.Lock()

    def call(self, work: Work[T], report: ReportProgress) -> T:
        """Call `work` in the worker and return its result, or raise the exception that it raised.

        Raise WorkerDied if the process dies, and InterruptedError if `stop` has been called.
        """
        process = self._ensure_running()
        try:
            self._progress_file.truncate(0)  # forget the count of the previous call
            reply_type, payload = _request(process, work, report)
        except (BrokenPipeError, EOFError, ValueError, pickle.UnpicklingError):  # a pipe was closed or cut short
            if self._stopped:
                raise InterruptedError("The run has ended.") from None
            process.kill()
            status = process.wait()
            raise WorkerDied(status, self._read_log_tail(), self._read_finished_count()) from None

        if reply_type == "raised":
            if self.device != "cpu":  # after one CUDA error, every later CUDA call in that process also fails
                self.restart()
            raise payload
        result: T = payload
        return result

    def restart(self) -> None:
        """Kill the process. The next call starts a new one."""
        with self._lock:
            self._kill()

    def stop(self) -> None:
        """Kill the process, and refuse all later calls."""
        with self._lock:
            self._stopped = True
            self._kill()

    def _kill(self) -> None:
        """Kill the process, if there is one, and wait for it to end. The caller holds `_lock`."""
        if self._process is None:
            return
        self._process.kill()
        # Leaving a Popen's `with` block closes its pipes and waits for it to end.
        with suppress(BrokenPipeError), self._process:
            pass

    def _ensure_running(self) -> "subprocess.Popen[bytes]":
        """Return the running process, after starting one if there is none or it has ended."""
        with self._lock:
            if self._stopped:
                raise InterruptedError("The run has ended.")
            if self._process is None or self._process.poll() is not None:
                self._kill()
                self._process = self._start()
            return self._process

    def _start(self) -> "subprocess.Popen[bytes]":
        """Start a worker process with a new log file and a new progress file, and return it."""
        # Decoders print messages that would break up the progress bars, so the worker's output goes to a file.
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115
        # The worker keeps its count of finished inputs in this file, where it can still be read after a crash.
        self._progress_file = tempfile.TemporaryFile()  # noqa: SIM115
        progress_fd = self._progress_file.fileno()
        return subprocess.Popen(
            # -P keeps the working directory off the import path, so that a user's file cannot replace a module.
            [sys.executable, "-P", "-m", __name__, self.device, str(progress_fd)],
            pass_fds=[progress_fd],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log_file,
            env=_worker_environment(),
            start_new_session=True,  # Ctrl-C then reaches only the parent, which stops its workers itself
        )

    def _read_log_tail(self) -> str:
        size = self._log_file.seek(0, os.SEEK_END)
        self._log_file.seek(max(size - _LOG_TAIL_BYTES, 0))
        return self._log_file.read().decode(errors="replace")

    def _read_finished_count(self) -> int | None:
        """Return the last progress that the worker reported in this call, or None if it reported none."""
        content = os.pread(self._progress_file.fileno(), _PROGRESS_BYTES, 0)
        return int.from_bytes(content) if content else None


def _request(process: "subprocess.Popen[bytes]", work: Work[Any], report: ReportProgress) -> tuple[str, Any]:
    """Send work to a worker and pass on its progress. Return ("returned", value) or ("raised", exception)."""
    assert process.stdin
    assert process.stdout
    _send(process.stdin, work)
    while True:
        reply_type, payload = pickle.load(process.stdout)
        if reply_type != "progress":
            return reply_type, payload
        report(payload)


def _worker_environment() -> dict[str, str]:
    """Return this process's environment and import path, with each numerical library limited to one thread."""
    return {
        **os.environ,
        **dict.fromkeys(_THREAD_LIMIT_VARIABLES, "1"),
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


# Everything below runs in the worker process.


def _serve(device: str, progress_fd: int) -> None:
    """Run the worker's main loop, which calls each function that the parent sends and replies with the outcome."""
    # Keep the real standard output for replies. Anything that is printed from now on goes to standard error.
    replies = os.fdopen(os.dup(_STDOUT_FD), "wb")
    os.dup2(_STDERR_FD, _STDOUT_FD)

    requests: queue.SimpleQueue[Work[Any]] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    report = _make_progress_reporter(progress_fd, replies)

    with suppress(BrokenPipeError):  # the parent is gone
        while True:
            work = requests.get()
            try:
                _select_gpu(device)
                _send(replies, ("returned", work(device, report)))
            except Exception as error:  # noqa: BLE001  the parent raises it again
                _send(replies, ("raised", _picklable_error(error)))
    _clean_up_and_exit()


def _read_requests(requests: "queue.SimpleQueue[Work[Any]]") -> None:
    """Put each request from standard input on the queue, and end the process when the parent closes that pipe.

    This runs in its own thread, so that the parent's death is noticed even in the middle of a job.
    """
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    except EOFError:
        _clean_up_and_exit()
    except BaseException:  # noqa: BLE001  without this thread, the worker would wait for ever
        traceback.print_exc()
        os._exit(1)


def _make_progress_reporter(progress_fd: int, replies: IO[bytes]) -> ReportProgress:
    """Return a callback that writes every count to the progress file, and sends a count to the parent at intervals."""
    last_sent_time = 0.0

    def report(finished_count: int) -> None:
        nonlocal last_sent_time
        os.pwrite(progress_fd, finished_count.to_bytes(_PROGRESS_BYTES), 0)
        if time.monotonic() - last_sent_time > REPORT_SECONDS:
            last_sent_time = time.monotonic()
            _send(replies, ("progress", finished_count))

    return report


@cache
def _select_gpu(device: str) -> None:
    """Make the worker's GPU the current device in torch. Otherwise every worker would also hold memory on GPU 0."""
    if device.startswith("cuda:"):
        import torch

        if torch.cuda.is_available():
            torch.cuda.set_device(device)


def _clean_up_and_exit() -> NoReturn:
    """Remove the shared memory that a dead parent left behind, even after `kill -9`, and then exit.

    `execv` replaces this process with the clean-up program. That stops any running job first, which matters because
    the job may still be writing decoded audio to shared memory.
    """
    program = "from audiotok.io.scratch import *; remove_abandoned(SHARED_MEMORY)"
    os.execv(sys.executable, [sys.executable, "-P", "-c", program])


def _picklable_error(error: Exception) -> Exception:
    """Return a copy of an exception that can be sent to the parent, with the worker's traceback attached as a note.

    An exception that does not survive pickling is replaced by a RuntimeError with the same message.
    """
    worker_traceback = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except (pickle.PickleError, AttributeError, TypeError):
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the worker:\n{worker_traceback}")
    return error


if __name__ == "__main__":
    _serve(device=sys.argv[1], progress_fd=int(sys.argv[2]))
