"""Repair takes the model's format from the engine, also behind a router and at a fallback."""

import pytest

from support.clients import FORMATS, WITH_TOOLS
from support.dialect_samples import WRITERS
from support.product import Product, cli
from support.simulator import Simulator, parser_flags
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow
UNKNOWN = {"model_path": "acme/finetune", "architectures": ["LlamaForCausalLM"]}


def salvaged_dialects(url):
    def is_made(dialect):
        leak = {"simulate": {"content": WRITERS[dialect]("read", {"path": "a"})}}
        return FORMATS["chat"](url, WITH_TOOLS | leak, False).calls

    return [dialect for dialect in ("dsml", "hermes", "kimi", "json") if is_made(dialect)]


@pytest.mark.parametrize(
    ("flags", "setting", "expected"),
    [
        (parser_flags("qwen25"), None, ["hermes"]),
        (parser_flags("qwen25"), "kimi_k2", ["kimi"]),
        (parser_flags(None), None, ["dsml"]),
        (parser_flags(None, **UNKNOWN), None, []),
    ],
    ids=["the engine's", "the setting", "the family's", "unknown"],
)
def test_calls_are_made_from_one_format(flags, setting, expected):
    config = {"mode": "repair", "repair": {"parser": setting}}
    with Simulator(*flags) as engine, Product(engine.url, config=config) as product:
        notes = product.wait_state("healthy")["notes"]
        assert salvaged_dialects(product.url) == expected
        assert any("repair.parser" in note for note in notes) is (not expected)


def test_a_router_has_the_format_of_its_engines():
    port = free_port()
    with (
        Simulator(*parser_flags("kimi_k2")) as engine,
        Simulator(*parser_flags(None, **UNKNOWN)) as router,
    ):
        front = {"name": "router", "role": "router", "listen": f"127.0.0.1:{port}"}
        engines = [front | {"upstream": router.url}, {"name": "engine", "upstream": engine.url}]
        with Product(None, config={"mode": "repair", "engines": engines}) as product:
            product.wait_state("healthy", name="engine")
            assert salvaged_dialects(f"http://127.0.0.1:{port}") == ["kimi"]


def test_a_fallback_has_the_format_of_the_engine_that_it_stands_in_for():
    with Simulator(*parser_flags("qwen25")) as engine, Simulator(*parser_flags("qwen25")) as spare:
        config = {"mode": "repair", "fallback": spare.url}
        with Product(engine.url, config=config) as product:
            wait_for(lambda: product.metric("fallback_usable"), what="the fallback's check")
            engine.stop()
            product.wait_state("down")
            assert salvaged_dialects(product.url) == ["hermes"] and spare.requests()


def test_a_parser_that_does_not_exist_is_refused_by_name(tmp_path):
    (config := tmp_path / "config.yaml").write_text("repair: {parser: deepseek}")
    done = cli("check-config", config)
    assert done.returncode and "'deepseek' is not one of" in done.stderr
