"""A loopback port in front of a server's REST port, to watch requests and make some fail."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import httpx

from integration.qdrant.servers import Server


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    body: Any


class Relay(Server):
    def __init__(self, server):
        self.requests = []
        self.intercept = lambda request: None
        """May return (status, JSON) to answer in the server's place."""
        self._onward = httpx.Client(base_url=server.url, timeout=60, trust_env=False)
        self._listener = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self))
        super().__init__(f"http://127.0.0.1:{self._listener.server_port}", None, server.key)
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, method, target, headers, content):
        url = httpx.URL(target)
        request = Request(method, url.path, dict(url.params), json.loads(content or "null"))
        self.requests.append(request)
        if own := self.intercept(request):
            return own[0], json.dumps(own[1]).encode()
        reply = self._onward.request(method, target, headers=headers, content=content)
        return reply.status_code, reply.content

    def close(self):
        self._listener.shutdown()
        self._listener.server_close()
        self._onward.close()


def failure(status, message):
    return status, {"status": {"error": message}}


def _handler(relay):
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = relay.answer(self.command, self.path, dict(self.headers), content)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = respond

        def log_message(self, *_):
            return

    return Handler
