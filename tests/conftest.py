"""Set up the environment that every test runs in, and the fixtures that many tests share."""

import atexit
import gc
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from statistics import fmean

import pytest
from threadpoolctl import threadpool_limits

import audiotok
from tests.support import s3, servers, shared_server, shortcuts
from tests.support.corpus import Corpus
from tests.support.startup import fork_server, sitecustomize

sitecustomize.collect_garbage_less_often()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it, and so would every child

# Prefect reads its settings once, on import, so they are set before any test module is.
_HOME = tempfile.mkdtemp(prefix="audiotok-tests-")
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
_S3_PORT = servers.free_port()
# pytest's first process owns what its workers share. They inherit its environment.
_OWNS_SHARED = "AUDIOTOK_TEST_SERVER_PORT" not in os.environ
if _OWNS_SHARED:
    _LISTENER = socket.create_server(("127.0.0.1", 0))
    os.environ["AUDIOTOK_TEST_SERVER_PORT"] = str(_LISTENER.getsockname()[1])
    os.environ["AUDIOTOK_TEST_SERVER_FOLDER"] = tempfile.mkdtemp(dir=_HOME)
_PORT = int(os.environ["AUDIOTOK_TEST_SERVER_PORT"])
for _name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "FSSPEC_"))]:
    del os.environ[_name]
os.environ.update(
    PREFECT_HOME=_HOME,
    PREFECT_API_URL=f"http://127.0.0.1:{_PORT}/api",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",
    DO_NOT_TRACK="1",
    OMP_NUM_THREADS="1",  # test files run side by side, and threads that wait for each other's cores crawl
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_OFFLINE="1",
    HF_DATASETS_CACHE=f"{_HOME}/datasets",
    AUDIOTOK_CACHE=f"{_HOME}/cache",
    PYTHONPATH=servers.with_startup_folder(os.environ.get("PYTHONPATH")),
    **s3.environment(_S3_PORT),
)
threadpool_limits(1)  # NumPy is already loaded, and its results can depend on the number of threads
sys.path.append(str(servers.STARTUP))  # a run gives its workers this path
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton too reads it on import

_ROUGH_SECONDS = {"server": 10, "download": 3, "slow": 3}  # of a test with this mark


def pytest_configure(config):
    if _OWNS_SHARED:
        shared = ExitStack()
        config.add_cleanup(shared.close)
        shared.enter_context(fork_server.running(_HOME))
        shared.enter_context(shared_server.started_on_demand(_LISTENER))


def pytest_collection_modifyitems(items):
    for item in items:
        if {"server", "s3_server", "page"} & set(item.fixturenames):
            item.add_marker(pytest.mark.server)
        if "full_mimi" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    _put_slow_files_first(items)


def _put_slow_files_first(items):
    """Order the files so that the quickest come last, and no worker is left alone with a long one."""
    costs = defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        costs[item.path].append(max((_ROUGH_SECONDS.get(name, 0) for name in marks), default=0))
    items.sort(key=lambda item: (-max(costs[item.path]), -fmean(costs[item.path])))


def pytest_collection_finish():
    gc.freeze()  # all that was imported stays alive, so no later collection needs to search it


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Yield the `Api` of the real Prefect server that all of pytest's workers share."""
    own_prefixes = f"{tmp_path_factory.getbasetemp()}/", s3.BUCKET_PREFIX
    with shared_server.connected(_PORT, own_prefixes) as api:
        yield api


@pytest.fixture
def no_server(server, tmp_path):
    """Return the environment of a user who has used Prefect before, and has no server running."""
    return shared_server.migrated_home(tmp_path / "home") | {"PREFECT_API_URL": None}


@pytest.fixture(scope="session")
def s3_server():
    with s3.s3_server(_S3_PORT) as door:
        yield door


@pytest.fixture
def bucket(s3_server):
    s3_server.open()
    return s3.Bucket(s3_server)


@pytest.fixture
def fresh_workers(monkeypatch):
    """Start each worker as a new interpreter, as it is for users, and not through the fork server."""
    monkeypatch.delenv(fork_server.ADDRESS_VARIABLE, raising=False)


@pytest.fixture(scope="session")
def quick_librosa():
    shortcuts.import_librosa_without_compiling()


@pytest.fixture
def quick_datasets():
    with shortcuts.random_dataset_fingerprints():
        yield


@pytest.fixture
def quick_retries(server):
    from audiotok.tasks.policy import RETRY_DELAYS_SECONDS as DELAYS

    usual, DELAYS[:] = DELAYS[:], [0.1, 0.2, 0.3]  # in place, since every task holds this very list
    yield
    DELAYS[:] = usual


@pytest.fixture
def corpus(tmp_path, request):
    """Return an empty corpus. Its runs use the real flow if the test asks for `server`, and else stay in-process."""
    return Corpus(tmp_path, audiotok.run) if "server" in request.fixturenames else Corpus(tmp_path)


@pytest.fixture(scope="session")
def tiny_mimi(tmp_path_factory):
    from tests.support.seeded import TINY_MIMI, save_mimi

    return save_mimi(tmp_path_factory.mktemp("tiny-mimi"), **TINY_MIMI)


@pytest.fixture(scope="session")
def full_mimi(tmp_path_factory):
    from tests.support.seeded import save_mimi

    return save_mimi(tmp_path_factory.mktemp("full-mimi"))


@pytest.fixture(scope="session")
def tiny_clap(tmp_path_factory):
    from tests.support.seeded import save_clap

    return save_clap(tmp_path_factory.mktemp("tiny-clap"))


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    from tests.support.seeded import save_whisper

    return save_whisper(tmp_path_factory.mktemp("tiny-whisper"))


@pytest.fixture(scope="session")
def tiny_snac(tmp_path_factory):
    from tests.support.snacs import NARROW, save_snac

    save_snac(folder := tmp_path_factory.mktemp("tiny-snac"), **NARROW)
    return folder


@pytest.fixture(scope="session")
def tiny_segmenter(tmp_path_factory):
    from tests.support.speaker_graphs import save_segmenter

    return save_segmenter(tmp_path_factory.mktemp("tiny-segmenter") / "model.onnx")


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    from tests.support.speaker_graphs import save_embedder

    return save_embedder(tmp_path_factory.mktemp("tiny-embedder") / "model.onnx")


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_loopback, "--disable-quic"])
        page = browser.new_page(viewport={"width": 1400, "height": 1400})
        page.set_default_timeout(30_000)
        expect.set_options(timeout=30_000)
        yield page


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
