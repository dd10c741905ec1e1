import pytest

from sglang_watchdog.engine.roles import Role
from sglang_watchdog.engine.topology import Placement, Topology
from sglang_watchdog.forensics.doctor.flag_checks import Setup, check_flags
from sglang_watchdog.forensics.doctor.probe_check import check_probes


def finding(name, **flags):
    return next((check for check in check_flags(Setup(flags)) if check.name == name), None)


@pytest.mark.parametrize(
    ("architecture", "path", "parser", "level", "recommended"),
    [
        ("Glm4MoeForCausalLM", "zai-org/GLM-4.5", None, "error", "glm."),
        ("Glm4MoeForCausalLM", "zai-org/GLM-4.5", "glm45", "ok", ""),
        ("Qwen4ExpForConditionalGeneration", "/model", None, "error", "auto."),
        ("Qwen4ExpForConditionalGeneration", "/model", "qwen3_coder", "ok", ""),
        ("Qwen3ForCausalLM", "my-qwen-4b", None, "error", "qwen."),
    ],
)
def test_the_recommended_parser_is_a_current_name(architecture, path, parser, level, recommended):
    flags = {"architectures": [architecture], "model_path": path, "tool_call_parser": parser}
    check = finding("tool_call_parser", **flags)
    assert (check.level, check.fix.rpartition(" ")[2]) == (level, recommended)


def test_the_kv_canary_is_named_only_if_the_release_has_it():
    assert finding("kv_canary") is None
    llama, mla = ({"architectures": [f"{name}ForCausalLM"]} for name in ("Llama", "DeepseekV3"))
    tiered = llama | {"enable_hierarchical_cache": True}
    assert "--kv-canary log" in finding("kv_canary", kv_canary="none", **llama).fix
    assert finding("kv_canary", kv_canary="log").level == "ok"
    assert finding("kv_canary", kv_canary="log", **tiered).level == "warning"
    for cannot_take_it in mla, tiered, {}:
        assert finding("kv_canary", kv_canary="none", **cannot_take_it) is None


@pytest.mark.parametrize(
    ("not_probed", "warned"),
    [("b", ""), ("ab", ""), ("r", ""), ("rb", "rb"), ("rab", "rab")],
)
def test_a_cache_counts_as_probed_by_any_way_that_reaches_it(not_probed, warned):
    why_not = {name: "A reason." if name in not_probed else None for name in "rab"}
    topology = Topology({"r": Placement(Role.ROUTER), "a": Placement(), "b": Placement()})
    checks = {name: check_probes(name, why_not, topology) for name in "rab"}
    assert "".join(name for name in checks if checks[name].level == "warning") == warned
    assert all(checks[name].summary.endswith("A reason.") for name in warned)
