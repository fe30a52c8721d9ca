"""Make several hosts on this machine. Each has a network namespace, and sees only its own part of pytest's folders.

The hosts are joined by a bridge that has a namespace of its own, so they can reach each other and nothing else.
"""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.support.servers import BIN, background
from tests.support.startup import fork_server

# Hide the other hosts' files behind this host's folder, and give it a /dev/shm of its own.
_ENTER_HOST = 'mount --bind "$1" "$2" && mount -t tmpfs tmpfs /dev/shm && cd "$2" && shift 2 && exec "$@"'


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Host:
    """A test reads and writes the host's files in `folder`. The host's own programs see them at `home`."""

    def __init__(self, network, name, address):
        self.address = address
        self.folder = network.folder / name
        self.home = network.hidden_folder
        self.namespace = f"{network.switch}-{name}"
        self._network = network
        self._name = name
        (self.folder / "tmp").mkdir(parents=True)

    def start(self, *line, env=None):
        """Start a program on this host. It ends when the network does."""
        own_folders = {"HOME": self.home, "TMPDIR": self.home / "tmp", "PREFECT_HOME": self.home / "prefect"}
        unshared = dict.fromkeys([fork_server.ADDRESS_VARIABLE, "PREFECT_API_URL", "AUDIOTOK_CACHE"])
        environment = own_folders | unshared | {"PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {})
        # `ip netns exec` also gives the program a mount namespace of its own.
        enter = shutil.which("ip"), "netns", "exec", self.namespace, "sh", "-c", _ENTER_HOST, "sh"
        return self._network.stack.enter_context(background(*enter, self.folder, self.home, *line, env=environment))

    def run(self, *line, env=None):
        process = self.start(*line, env=env)
        assert process.wait(240) == 0, process.output()

    def set_link(self, state):
        """Set the host's port on the bridge "up" or "down". The host's packets are then lost, with no error."""
        _ip("-n", self._network.switch, "link", "set", self._name, state)

    def power_off(self):
        """Cut the link first, so that no peer is told that its connections have closed."""
        self.set_link("down")
        self.kill_processes()

    def kill_processes(self):
        while pids := _ip("netns", "pids", self.namespace).split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)


class Network:
    def __init__(self, stack, folder, hidden_folder):
        self.stack = stack
        self.folder = folder
        self.hidden_folder = hidden_folder
        self.switch = f"audiotok-{uuid.uuid4().hex[:8]}"
        self._host_count = 0
        self._add_namespace(self.switch)
        _ip("-n", self.switch, "link", "add", "bridge0", "up", "type", "bridge")

    def _add_namespace(self, name):
        _ip("netns", "add", name)
        self.stack.callback(_ip, "netns", "delete", name)

    def add_host(self, name):
        self._host_count += 1
        host = Host(self, name, f"10.77.0.{self._host_count}")
        self._add_namespace(host.namespace)
        self.stack.callback(host.kill_processes)
        _ip("-n", self.switch, "link", "add", "name", name, "type", "veth", "peer", "eth0", "netns", host.namespace)
        _ip("-n", self.switch, "link", "set", name, "master", "bridge0", "up")
        _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            _ip("-n", host.namespace, "link", "set", device, "up")
        return host


@contextmanager
def private_network(folder, hidden_folder):
    """Yield a `Network` whose hosts keep their files in `folder`, or skip the test if namespaces cannot be made."""
    with ExitStack() as stack:
        try:
            network = Network(stack, folder, hidden_folder)
        except FileNotFoundError:
            pytest.skip("network namespaces cannot be made, since iproute2 is not installed")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made: {error.stderr.strip()}")
        yield network
