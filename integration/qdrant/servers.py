"""Qdrant servers for tests and benchmarks: the program in QDRANT_BIN or on the PATH, on Linux.

    with Cluster(3) as cluster:
        client = cluster.nodes[0].client(grpc=True)

A node listens on loopback ports of its own, sends no telemetry, keeps its data in a temporary
folder, and dies with the process that started it.
"""

import atexit
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from qdrant_client import AsyncQdrantClient, QdrantClient

PROGRAM = os.environ.get("QDRANT_BIN") or shutil.which("qdrant")
MISSING = "no Qdrant server: set QDRANT_BIN, or put `qdrant` on the PATH"

SMALL = {
    "storage.wal.wal_capacity_mb": 1,
    "storage.optimizers.default_segment_number": 1,
    "cluster.consensus.tick_period_ms": 50,
}
"""Settings that make collections cheap. Pass `settings={}` for Qdrant's own defaults."""

# The watcher kills the node's process group once our end of its pipe closes, however we end.
_TIED = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" </dev/null'


@dataclass
class Server:
    """Where a server listens. Both ports are always given, so no client falls back on a default."""

    url: str
    grpc_port: int | None
    key: str | None = None

    def client(self, *, grpc=False, asynchronous=False, **options):
        ports = {"port": urlsplit(self.url).port, "grpc_port": self.grpc_port or 0}
        options = {"api_key": self.key, "timeout": 60, "prefer_grpc": grpc, **ports, **options}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Api key is used with an insecure connection")
            kind = AsyncQdrantClient if asynchronous else QdrantClient
            return kind(url=self.url, check_compatibility=False, **options)


class Node(Server):
    """It joins the cluster of `first`, if that is given."""

    def __init__(self, folder, settings=SMALL, key=None, first=None):
        self.folder, self.process = folder, None
        self._held = [_hold_port() for _ in range(3)]
        rest, grpc, peers = (each.getsockname()[1] for each in self._held)
        super().__init__(f"http://127.0.0.1:{rest}", grpc, key)
        self.peer_url = f"http://127.0.0.1:{peers}"
        self._arguments = ["--uri", self.peer_url] * bool(settings.get("cluster.enabled"))
        self._arguments += ["--bootstrap", first.peer_url] if first else []
        settings = {
            **settings,
            **({"service.api_key": key, "service.jwt_rbac": True} if key else {}),
            "service.host": "127.0.0.1",  # Also that of gRPC, and of the port for peers.
            "service.http_port": rest,
            "service.grpc_port": grpc,
            "cluster.p2p.port": peers,
            "telemetry_disabled": True,
        }
        self._environment = {
            "QDRANT__" + name.upper().replace(".", "__"): json.dumps(value).strip('"')
            for name, value in settings.items()
        }
        folder.mkdir(exist_ok=True)

    def start(self):
        """Also after `stop` or `kill`, with the same data and ports."""
        program = Path(shutil.which(PROGRAM) or PROGRAM).resolve()
        with (self.folder / "log").open("ab") as log:
            # The node inherits this lock, so a start waits until a killed one is gone.
            fcntl.flock(log, fcntl.LOCK_EX)
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", _TIED, "sh", program, "--disable-telemetry", *self._arguments],
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(self._is_ready, f"the node in {self.folder} to start")

    def _is_ready(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"Qdrant ended:\n{(self.folder / 'log').read_text()[-2000:]}")
        try:
            return httpx.get(f"{self.url}/readyz", verify=False, trust_env=False).is_success
        except httpx.TransportError:
            return False

    def stop(self):
        """Let it finish the requests that it has, as a rolling restart does."""
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(60)
        self.kill()

    def kill(self):
        if self.process is not None:
            self.process.communicate(b"\n")
            self.process = None

    def close(self):
        self.kill()
        for each in self._held:
            each.close()


class Cluster:
    """One node, or several that share consensus. `settings` has Qdrant's names, joined by dots."""

    def __init__(self, size=1, *, key=None, settings=SMALL):
        if PROGRAM is None:
            raise RuntimeError(MISSING)
        self.folder, self.nodes = Path(tempfile.mkdtemp(prefix="qdrant-")), []
        settings = {"cluster.enabled": size > 1, **settings}
        try:
            for number in range(size):
                first = self.nodes[0] if number else None
                self.nodes.append(Node(self.folder / str(number), settings, key, first))
                self.nodes[-1].start()
        except BaseException:
            self.close()
            raise

    def close(self):
        for node in self.nodes:
            node.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@cache
def shared():
    """The server in QDRANT_URL, or one node that lasts as long as this process, or None."""
    if url := os.environ.get("QDRANT_URL"):
        port = os.environ.get("QDRANT_GRPC_PORT")
        return Server(url, int(port) if port else None, os.environ.get("QDRANT_API_KEY"))
    if PROGRAM is None:
        return None
    cluster = Cluster()
    atexit.register(cluster.close)
    return cluster.nodes[0]


def wait_for(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)


def _hold_port():
    """Bound but not listening: our node can take the port, and it stays ours while that is down."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held
