"""Run a real S3 server on loopback, behind a proxy (`Door`) that records requests and can be shut."""

import os
import re
import shutil
import socket
import tempfile
import threading
import uuid
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import httpx
import s3fs

from tests.support.servers import background, free_port, until

BUCKET_PREFIX = f"s3://bucket-{os.getpid()}-"  # which tells this process's runs from others on a shared server
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (\S+) HTTP/1\.1\r\n")
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(_DENIED)


class Door:
    """This proxy passes bytes on unchanged. Shutting it cuts every connection, as the server's death would."""

    def __init__(self, port, server_port):
        self.requests = []
        self.on_request = lambda method, path: None
        self.refuses = lambda method, path: False
        self._ports = port, server_port
        self._sockets = set()
        self._is_open = False

    def open(self):
        if not self._is_open:
            listener = socket.create_server(("127.0.0.1", self._ports[0]))
            self._sockets.add(listener)
            self._is_open = True
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def shut(self):
        self._is_open = False
        sockets, self._sockets = self._sockets, set()
        for each in list(sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", self._ports[1]))
                self._sockets.update(ends)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pass, args=pair, daemon=True).start()

    def _pass(self, source, target):
        with suppress(OSError), source:
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if request := _REQUEST.match(data):
                    self.requests.append((request[1].decode(), unquote(request[2].decode())))
                    self.on_request(*(asked := (request[1].decode(), unquote(request[2].decode()))))
                    if self.refuses(*asked):
                        source.sendall(_REFUSAL + _DENIED * (asked[0] != "HEAD"))
                        break
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        self._sockets.discard(source)


def seaweedfs_command(weed, folder, port, address="127.0.0.1"):
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = ports | {"s3.port": port, "s3.port.iceberg": 0, "dir": folder, "ip": address, "ip.bind": address}
    options |= {"master.telemetry": "false", "master.peers": "none", "master.volumeSizeLimitMB": 64, "volume.max": 500}
    options |= {"filer.localSocket": f"{folder}/f.sock", "s3.localSocket": f"{folder}/s.sock"}
    return weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())


def environment(port, address="127.0.0.1"):
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://{address}:{port}",
        "AWS_ACCESS_KEY_ID": "test-key-id",
        "AWS_SECRET_ACCESS_KEY": "test-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
    }


@contextmanager
def s3_server(port):
    inner = free_port()
    with tempfile.TemporaryDirectory() as folder:
        weed = shutil.which("weed")
        line = (
            seaweedfs_command(weed, folder, inner) if weed else ("moto_server", "--host", "127.0.0.1", "--port", inner)
        )
        with background(*line):
            until(lambda: httpx.get(f"http://127.0.0.1:{inner}/").status_code < 500)
            door = Door(port, inner)
            yield door
            door.shut()


class Bucket:
    def __init__(self, door):
        self.door = door
        self.fs = s3fs.S3FileSystem(use_listings_cache=False)
        self.uri = BUCKET_PREFIX + uuid.uuid4().hex[:8]
        door.on_request = door.refuses = lambda method, path: None
        self.fs.mkdir(self.uri)
        until(self._accepts_writes)

    def _accepts_writes(self):
        """SeaweedFS answers before it has storage for a new bucket, and until then a write may fail."""
        with suppress(OSError):
            self.fs.pipe_file(f"{self.uri}/first", bytes(4096))
            self.fs.rm_file(f"{self.uri}/first")
            return True
        return False

    def upload(self, root):
        for path in root.rglob("*"):
            if path.is_file():
                self.fs.pipe_file(f"{self.uri}/{path.relative_to(root)}", path.read_bytes())
        self.door.requests.clear()

    def contents(self, folder):
        root = f"{self.uri}/{folder}"
        return {name[len(root) - len("s3:/") :]: self.fs.cat_file(name) for name in self.fs.find(root)}
