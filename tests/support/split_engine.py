"""A stand-in for SGLang on two hosts: the simulator, and a titled rank on each host.

Run it with SGLang's `--port`, `--nnodes`, `--node-rank` and `--dist-init-addr`. As in SGLang, the
head serves only once the ranks have met, tokens stop while the other rank does not answer, and
when one rank dies the other follows, and then each launcher.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

_FOLLOWS_AFTER, _LAUNCHER_AFTER, _PATIENCE = 0.15, 1.0, 1.0


def meet(options):
    host, port = options.dist_init_addr.split(":")
    if not options.node_rank:
        return socket.create_server((host, int(port))).accept()[0]
    while True:
        with contextlib.suppress(OSError):
            return socket.create_connection((host, int(port)))
        time.sleep(0.1)


def rank(options):
    peer = meet(options)
    print("met", flush=True)
    peer.settimeout(None if options.node_rank else _PATIENCE)
    with contextlib.suppress(ConnectionError):
        while True:
            peer.send(b".")
            try:
                if not peer.recv(1):
                    break
            except TimeoutError:
                with contextlib.suppress(OSError):
                    wedge(options.port)
            time.sleep(0.02)
    time.sleep(_FOLLOWS_AFTER)


def wedge(port):
    body, headers = b'{"wedge": "engine"}', {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/simulator/faults", body, headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5)


class Stub(BaseHTTPRequestHandler):
    def do_GET(self):
        paths = {path: {} for path in ("/health", "/health_generate", "/ping")}
        bodies = dict.fromkeys(paths, "") | {"/metrics": "sglang:num_running_reqs 0\n"}
        body = (bodies | {"/openapi.json": json.dumps({"paths": paths})}).get(self.path)
        self.send_response(404 if body is None else 200)
        self.end_headers()
        self.wfile.write((body or "").encode())

    def log_message(self, *_):
        pass


def launcher(options):
    if os.path.exists(os.environ.get("FAIL_IF", "")):
        sys.exit(3)
    child = subprocess.Popen(
        [f"sglang::scheduler_TP{options.node_rank}", __file__, "--is-rank", *sys.argv[1:]],
        executable=sys.executable,
        env=os.environ | {"PYTHONHOME": sys.base_prefix},
        stdout=subprocess.PIPE,
    )

    def follow():
        child.wait()
        time.sleep(_LAUNCHER_AFTER)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
    child.stdout.readline()
    if options.node_rank:
        HTTPServer(("127.0.0.1", options.port), Stub).serve_forever()
    info = json.dumps({"tp_size": 2, "nnodes": 2, "dist_init_addr": options.dist_init_addr})
    sys.argv[1:] = "--port", str(options.port), "--server-info", info
    import sglang_watchdog.simulator.__main__  # noqa: F401


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in "--port", "--nnodes", "--node-rank", "--tp":
        parser.add_argument(name, type=int)
    parser.add_argument("--dist-init-addr")
    parser.add_argument("--is-rank", action="store_true")
    given = parser.parse_args()
    (rank if given.is_rank else launcher)(given)
