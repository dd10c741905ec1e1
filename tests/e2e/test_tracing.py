"""The watchdog as a process, sending its spans to a receiver of OTLP."""

import contextlib
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.clients import CHAT, HELLO, WITH_TOOLS, http
from support.collector import Collector, grpc_collector, http_collector
from support.product import Product
from support.real_router import NEEDS_ROUTER, RealRouter
from support.receiver import HANG, Receiver
from support.simulator import Simulator
from support.tools import output_of
from support.upgrading import Upgradable, is_gone
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow

CALLER = "00f067aa0ba902b7"
CLIENT_KIND = 3
TEXT = "One engine stops in the middle of this answer, and the next says the rest of it. " * 3
SLOW = HELLO | {
    "stream": True,
    "stream_options": {"include_usage": True},
    "simulate": {"content": TEXT, "delay": 0.03},
}


def in_trace(flags="01", **headers):
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{CALLER}-{flags}"} | headers


def ask(product, headers, body=HELLO, path=CHAT, **options):
    return http.post(product.url + path, json=body, headers=headers, **options)


def own(span):
    prefix = "sglang_watchdog."
    return {k.removeprefix(prefix): v for k, v in span.attributes.items() if k.startswith(prefix)}


@pytest.fixture(scope="module")
def traced():
    with http_collector() as collector, Simulator() as engine:
        env = collector.env | {
            "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=a",
            "OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=pod-0",
        }
        config = {"repair": {"parser": "deepseekv4"}}
        with Product(engine.url, "--mode", "repair", config=config, env=env) as product:
            product.wait_state("healthy")
            yield collector, engine, product


def test_a_generation_is_a_span_in_its_callers_trace_and_the_parent_of_the_engines(traced):
    collector, engine, product = traced
    trace, headers = in_trace(tracestate="vendor=a", **{"x-request-id": "req-1"})
    answer = ask(product, headers).json()
    [span] = collector.wait_for_trace(trace)
    assert (span.name, span.kind, span.failed) == ("chat simulated", CLIENT_KIND, False)
    assert (span.parent, span.state) == (CALLER, "vendor=a")
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "sglang",
        "gen_ai.request.model": "simulated",
        "gen_ai.response.id": answer["id"],
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": answer["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": answer["usage"]["completion_tokens"],
        "server.port": engine.port,
    }.items() <= span.attributes.items()
    expected = {"attempts": 1, "verdict": "clean", "result": "clean", "request_id": "req-1"}
    assert expected.items() <= own(span).items()
    assert span.resource["service.name"] == "sglang-watchdog"
    assert span.resource["k8s.pod.name"] == "pod-0"
    assert collector.received()[0][0]["x-tenant"] == "a"
    passed = engine.requests()[-1]["headers"]
    assert (passed["traceparent"], passed["tracestate"]) == (f"00-{trace}-{span.id}-01", "vendor=a")
    # Neither canaries nor the admin listener's requests have spans.
    assert {each.name for each in collector.spans()} <= {span.name, "text_completion simulated"}
    assert len(collector.spans()) <= len(engine.requests())


def test_a_span_has_the_verdict_and_the_repair_but_no_text_and_no_key(traced):
    collector, _, product = traced
    key = "a-key-of-this-client"
    trace, headers = in_trace(authorization=f"Bearer {key}", **{"x-request-id": key})
    body = WITH_TOOLS | {"simulate": "leak", "model": "PRIVATE" * 1000, "rid": key}
    body["messages"] = [{"role": "user", "content": "PRIVATE"}]
    assert ask(product, headers, body).json()["choices"][0]["message"]["tool_calls"]
    [span] = collector.wait_for_trace(trace)
    assert (own(span)["verdict"], own(span)["result"]) == ("leak", "repaired")
    assert "salvage:succeeded" in own(span)["repairs"]
    sent = b"".join(body for _, body in collector.received())
    assert not any(text.encode() in sent for text in ("PRIVATE", "DSML", key))


def test_failed_refused_and_cancelled_requests_have_spans(traced):
    collector, engine, product = traced
    (failed, one), (refused, two), (cancelled, three) = in_trace(), in_trace(), in_trace()
    engine.set(error_share=1)
    assert ask(product, one, {"prompt": "Hello"}, "/v1/completions").status_code == 500
    engine.set(error_share=0)
    product.post("/api/drain", json={}).raise_for_status()
    assert ask(product, two).status_code == 503
    product.post("/api/undrain", json={}).raise_for_status()
    with http.stream("POST", product.url + CHAT, json=SLOW, headers=three) as response:
        next(response.iter_raw())
    spans = [collector.wait_for_trace(trace)[0] for trace in (failed, refused, cancelled)]
    assert [(own(s)["outcome"], s.attributes.get("error.type"), s.failed) for s in spans] == [
        ("engine_error", "500", True),
        ("refused", "draining", True),
        ("cancelled", None, False),
    ]
    assert spans[0].name == "text_completion simulated" and own(spans[1])["attempts"] == 0


def test_the_callers_choice_not_to_sample_holds_and_bad_headers_do_no_harm(traced):
    collector, engine, product = traced
    unsampled, headers = in_trace("00")
    ask(product, headers).raise_for_status()
    assert engine.requests()[-1]["headers"]["traceparent"].endswith("-00")
    for state in "MALFORMED", "a=" + "b" * 5000:
        trace, headers = in_trace(tracestate=state)
        ask(product, headers).raise_for_status()
        assert collector.wait_for_trace(trace)[0].state == ""
    ask(product, {"traceparent": "MALFORMED", "tracestate": "a=b"}).raise_for_status()
    passed = engine.requests()[-1]["headers"]
    assert collector.wait_for_trace(passed["traceparent"].split("-")[1])[0].parent == ""
    assert "tracestate" not in passed and "MALFORMED" not in product.log()
    assert unsampled not in {span.trace for span in collector.spans()}


@pytest.mark.parametrize("receiving", [http_collector, grpc_collector])
def test_a_held_request_and_a_continued_stream_are_one_span_each(receiving):
    engine, flags = Simulator(), ("--mode", "repair")
    with (
        receiving() as collector,
        Product(None, *flags, command=engine.command, env=collector.env) as product,
        ThreadPoolExecutor() as pool,
    ):
        product.wait_state("healthy")
        (continued, one), (held, two) = in_trace(), in_trace()
        stream = pool.submit(ask, product, one, SLOW)
        wait_for(lambda: any(entry["pieces"] > 3 for entry in engine.requests()))
        psutil.Process(engine.state()["pid"]).kill()
        wait_for(lambda: product.metric("engine_available") == 0)
        assert ask(product, two).is_success and "[DONE]" in stream.result().text
        [first], [second] = collector.wait_for_trace(continued), collector.wait_for_trace(held)
        parents = {entry["headers"]["traceparent"].split("-")[2] for entry in engine.requests()}
    assert parents == {first.id, second.id} and len(collector.spans()) == 2
    assert (own(first)["attempts"], own(second)["attempts"]) == (2, 1)
    assert [event["sglang_watchdog.purpose"] for event in first.events] == ["continuation"]
    for span in first, second:
        assert 0 < own(span)["held_seconds"] < span.seconds
        assert own(span)["result"] == "clean" and not span.failed
    waited = first.attributes["gen_ai.response.time_to_first_chunk"] + own(first)["held_seconds"]
    assert waited < first.seconds
    assert product.process.returncode == 0


def test_spans_are_sent_after_a_crash_across_an_upgrade_and_at_the_end():
    with http_collector() as collector, Simulator() as engine:
        env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "mine"}
        with Upgradable(engine.url, env=env) as product:
            product.wait_state("healthy")
            serving = psutil.Process(product.pid)
            serving.kill()
            wait_for(lambda: is_gone(serving))
            (before, one), (after, two) = in_trace(), in_trace()
            ask(product, one | {"Connection": "close"}).raise_for_status()
            product.upgrade()
            assert own(collector.wait_for_trace(before)[0])["verdict"] == "clean"
            ask(product, two).raise_for_status()
        assert collector.wait_for_trace(after)[0].resource["service.name"] == "mine"


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_collector_that_never_answers_holds_up_neither_traffic_nor_the_end(protocol):
    with Receiver(default=HANG) as silent, Simulator() as engine:
        url = silent.url if protocol != "grpc" else f"http://127.0.0.1:{free_port()}"
        env = Collector(url, protocol, list).env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        env |= {"OTEL_BSP_MAX_QUEUE_SIZE": "4", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2"}
        with Product(engine.url, env=env) as product:
            product.wait_state("healthy")
            for _ in range(30):
                ask(product, {}, HELLO | {"max_tokens": 1}).raise_for_status()
            wait_for(lambda: "Queue full" in product.log())
            assert product.log().count("Queue full") <= 2
    assert product.process.returncode == 0  # It was not killed for taking too long.


@pytest.mark.parametrize(
    ("variables", "lines"),
    [
        ({"OTEL_SDK_DISABLED": "true"}, []),
        ({"OTEL_TRACES_EXPORTER": "none"}, []),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, []),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, ["only otlp"]),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, ["only otlp"]),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, ["check the OTEL_* variables"]),
        ({"OTEL_PROPAGATORS": "b3", "NO_EXTRA": "1"}, ["sglang-watchdog[otel]"]),
    ],
    ids=str,
)
def test_it_starts_without_tracing_and_leaves_the_engine_its_variables(variables, lines, tmp_path):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"} | variables
    if "NO_EXTRA" in env:
        missing = "import sys; sys.modules['opentelemetry.sdk'] = None"
        (tmp_path / "sitecustomize.py").write_text(missing)
        env["PYTHONPATH"] = str(tmp_path)
    engine = Simulator()
    with Product(None, command=engine.command, env=env) as product:
        product.wait_state("healthy")
        _, headers = in_trace()
        ask(product, headers).raise_for_status()
        assert engine.requests()[0]["headers"]["traceparent"] == headers["traceparent"]
        given = psutil.Process(engine.state()["pid"]).environ()
        logged = [line for line in product.log().splitlines() if "traces" in line]
    assert len(logged) == len(lines) and all(map(str.__contains__, logged, lines))
    assert all(given.get(name, "") == value for name, value in variables.items())


def test_the_sdk_is_not_loaded_unless_tracing_is_on():
    code = "import sys, sglang_watchdog.service.process; print('opentelemetry.sdk' in sys.modules)"
    assert output_of(sys.executable, "-c", code) == "False\n"


@NEEDS_ROUTER
@pytest.mark.parametrize("roles", [("regular",), ("prefill", "decode")], ids="-".join)
def test_behind_the_real_router_spans_nest_and_the_turn_is_counted_once(roles):
    with contextlib.ExitStack() as stack:
        collector, inner = stack.enter_context(http_collector()), []
        for role in roles:
            flags = ("--disaggregation-mode", role) if role != "regular" else ()
            engine = stack.enter_context(Simulator(*flags))
            inner.append(stack.enter_context(Product(engine.url, env=collector.env)))
            inner[-1].wait_state("healthy")
        before = RealRouter.before_pair if len(roles) > 1 else RealRouter.before_replicas
        router = stack.enter_context(before(*(each.url for each in inner)))
        outer = stack.enter_context(
            Product(router.url, config={"role": "router"}, env=collector.env)
        )
        outer.wait_state("healthy")
        trace, headers = in_trace()
        ask(outer, headers).raise_for_status()
        spans = collector.wait_for_trace(trace, 1 + len(roles))
        [top] = [span for span in spans if span.parent == CALLER]
        assert [span.parent for span in spans if span is not top] == [top.id] * len(roles)
        assert [each.metric("turns_total") for each in (outer, *inner)] == [1, *[0] * len(roles)]
