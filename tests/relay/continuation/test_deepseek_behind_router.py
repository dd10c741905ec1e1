"""A DeepSeek V4 turn with tools is continued through the real router, with its real encoder."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.clients import CHAT, READ, http
from support.deepseek import renderer
from support.product import Product
from support.real_router import NEEDS_ROUTER, RealRouter
from support.simulator import Simulator
from support.waiting import free_port, wait_for

pytestmark = [pytest.mark.tools, NEEDS_ROUTER]
ANSWER = "The log says that the disk was full, and that nothing was lost."


@contextlib.contextmanager
def half(role, render):
    """A simulator behind SGLang's rendering. Yields it, its URL, and the prompts of its streams."""
    prompts = []

    class Rendering(BaseHTTPRequestHandler):
        def answer(self, status, body, kind="application/json"):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = json.loads(body) if self.path == CHAT else {}
            if "chat_template_kwargs" in request:
                if "error" in (found := render(request)):
                    return self.answer(400, {"error": {"message": found["error"]}})
                if not request.get("stream"):
                    ids = found["ids"] if request.get("return_prompt_token_ids") else None
                    usage = {"prompt_tokens": len(found["ids"])}
                    return self.answer(
                        200, {"choices": [{"prompt_token_ids": ids}], "usage": usage}
                    )
                prompts.append(found["prompt"])
            reply = http.request(self.command, engine.url + self.path, content=body)
            return self.answer(
                reply.status_code, reply.content, reply.headers.get("content-type", "")
            )

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    with (
        Simulator("--disaggregation-mode", role) as engine,
        ThreadingHTTPServer(("127.0.0.1", free_port()), Rendering) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield engine, f"http://127.0.0.1:{server.server_port}", prompts
        server.shutdown()


def test_the_token_ids_reach_both_servers():
    listen = {name: f"127.0.0.1:{free_port()}" for name in ("router", "prefill", "decode")}
    router = RealRouter.before_pair(f"http://{listen['prefill']}", f"http://{listen['decode']}")
    with (
        renderer("dsv4") as render,
        half("prefill", render) as (_, prefill_url, prefilled),
        half("decode", render) as (decode, decode_url, decoded),
    ):
        urls = {"router": router.url, "prefill": prefill_url, "decode": decode_url}
        engines = [{"name": n, "role": n, "upstream": urls[n], "listen": listen[n]} for n in urls]
        config = {"engines": engines, "relay": {"continue_streams": True, "hold_requests": True}}
        with Product(None, config=config) as product, router:
            wait_for(lambda: product.status("router")["ready"], 60)
            decode.script({"content": ANSWER, "error_after": 5}, {"content": ANSWER})
            request = {
                "model": "simulated",
                "messages": [{"role": "user", "content": "And the log?"}],
            }
            request |= {
                "tools": [READ],
                "stream": True,
                "chat_template_kwargs": {"thinking": False},
            }
            lines = http.post(f"http://{listen['router']}{CHAT}", json=request).text.splitlines()
            events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
            assert not [event for event in events if "error" in event]
            deltas = (choice["delta"] for event in events for choice in event["choices"])
            assert "".join(delta.get("content") or "" for delta in deltas) == ANSWER
            assert prefilled == decoded == [decoded[0], decoded[0] + "The log says that the"]
            product.wait_metric("responses_total", 1, engine="router")
            assert product.metric("responses_total", engine="decode") == 0
