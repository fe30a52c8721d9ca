"""Start a run's worker processes by forking a process that has already imported NumPy, torch and transformers.

Those imports take a worker from one to six seconds, and the tests start hundreds of workers. The code under test still
starts `python -P -m WORKER_MODULE`. sitecustomize.py makes that process a stand-in, which sends its arguments,
environment and open files here. A fork then runs the module. The fork dies when its stand-in does, and the stand-in
ends with the fork's exit status or signal.

No part of audiotok is imported before the fork, and no fork is used twice. To give a test ordinary workers, use the
`fresh_workers` fixture.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress

ADDRESS_VARIABLE = "AUDIOTOK_TEST_FORK_SERVER"
PRELOADED = [
    *("av", "numba", "pandas", "pyarrow.compute", "pyarrow.parquet", "pydantic.main", "s3fs", "scipy.signal"),
    *("soundfile", "soxr", "torch", "transformers.models.auto.modeling_auto"),
    *("transformers.models.auto.tokenization_auto", "transformers.models.clap.modeling_clap"),
]
# The preloaded libraries read these variables as they are imported, so a fork could not take other values.
READ_ON_IMPORT = ("HF_HOME", "HF_HUB_", "FSSPEC_", "NUMBA_", "OMP_", "TRITON_")
THREAD_LIMITS = {"MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # as a run sets them for its workers
MAX_MESSAGE_BYTES, MAX_FILES = 1 << 17, 16
POLL_SECONDS = 0.02
DECLINED = b"declined"


def _import_settings(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_ON_IMPORT)}


def _open_descriptors():
    listed = [int(name) for name in os.listdir("/proc/self/fd")]
    return [number for number in listed if os.path.exists(f"/proc/self/fd/{number}")]  # less that of the listing


def hand_over(module, arguments):
    """Have a fork run the module in this process's place, and end as it does. Return only if the server declines."""
    descriptors = _open_descriptors()
    request = {
        "argv": [module, *arguments],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "path": sys.path,
        "prefix": sys.prefix,
        "descriptors": descriptors,
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(os.environ[ADDRESS_VARIABLE])
        socket.send_fds(connection, [json.dumps(request).encode()], descriptors)
        reply = connection.recv(MAX_MESSAGE_BYTES)
    if reply == DECLINED:
        return
    status = int(reply or 1)
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _run_in_fork(connection, request, received):
    # The stand-in sends nothing more, so the next event on its connection is its death. That raises SIGIO here, which
    # ends this process even inside a decoder.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([connection], [], [], 0)[0]:
        return
    connection.close()  # the server's copy keeps the setting alive

    # The received files must get the numbers that they had in the stand-in, so first move them out of the way.
    first_free = max(*received, *request["descriptors"]) + 1
    moved = [fcntl.fcntl(number, fcntl.F_DUPFD, first_free) for number in received]
    for number in received:
        os.close(number)
    for number, wanted in zip(moved, request["descriptors"], strict=True):
        os.dup2(number, wanted)
        os.close(number)

    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv, sys.path[:], tempfile.tempdir = request["argv"], request["path"], None
    importlib.invalidate_caches()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _start_fork(connection, other_sockets, import_settings):
    """Read a stand-in's request. Return the process id of its fork, or None if it gets none."""
    message, received, *_ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, MAX_FILES)
    try:
        if not message:  # it was killed before it could ask
            return None
        request = json.loads(message)
        if request["prefix"] != sys.prefix or _import_settings(request["environment"]) != import_settings:
            _reply(connection, DECLINED)
            return None
        pid = os.fork()
        if pid:
            return pid
        try:
            for other in other_sockets:
                other.close()
            _run_in_fork(connection, request, received)
            os._exit(0)
        finally:  # reached only by an exception, which must not return to the server's loop
            traceback.print_exc()
            os._exit(1)
    finally:
        for number in received:
            os.close(number)


def _reply(connection, message):
    with suppress(OSError):  # the stand-in may be dead
        connection.send(message)


def _report_ended_forks(connections):
    for pid in list(connections):
        has_ended, wait_status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            with connections.pop(pid) as connection:
                _reply(connection, str(os.waitstatus_to_exitcode(wait_status)).encode())


def _serve(listener):
    """Serve until standard input closes. Import nothing until the first request."""
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        return
    import_settings = _import_settings(os.environ)
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    connections = {}  # by the process id of each fork
    while True:
        ready = select.select([listener, sys.stdin], [], [], POLL_SECONDS if connections else None)[0]
        if sys.stdin in ready:
            return
        _report_ended_forks(connections)
        if listener in ready:
            connection, _ = listener.accept()
            pid = _start_fork(connection, [listener, *connections.values()], import_settings)
            if pid:
                connections[pid] = connection
            else:
                connection.close()


@contextmanager
def running(folder):
    """Run the fork server for the processes that start within the block. It needs Linux, and otherwise does nothing."""
    if sys.platform != "linux":
        yield
        return
    address = os.path.join(folder, "forks")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, str(listener.fileno())],
            env=os.environ | THREAD_LIMITS,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    os.environ[ADDRESS_VARIABLE] = address
    with server:
        yield


if __name__ == "__main__":
    if os.fork() == 0:  # so that a test that looks for its own process's descendants does not find the forks
        _serve(socket.socket(fileno=int(sys.argv[1])))
