"""Which suspects apply, what each does to the command, and how keys are hidden."""

import json
import shlex

import pytest

from sglang_watchdog.common.errors import UserError
from sglang_watchdog.forensics.bisect.command_line import shown
from sglang_watchdog.forensics.bisect.job import Bisection
from sglang_watchdog.forensics.bisect.methods import Method, methods_for
from sglang_watchdog.forensics.bisect.suspects import (
    built_in_suspects,
    changed_command,
    expected_features,
    named_suspects,
    reported_features,
)
from sglang_watchdog.store.records import IncidentKind
from support.shared import shared


def changes(flags, reported=None, judges_chat=True):
    """For each suspect, the flags that the engine is then given; and those out of reach."""
    command = ["sglang", *shlex.split(flags)]
    features = expected_features(command) if reported is None else reported_features(reported)
    found, stuck = built_in_suspects(command, features, judges_chat=judges_chat)
    return {s.name: shlex.join(changed_command(command, [s])[1:]) for s in found}, stuck


@pytest.mark.parametrize(
    ("flags", "name", "changed"),
    [
        ("--enable-hierarchical-cache --tp 8", "the hierarchical cache", "--tp 8"),
        ("--enable-hierarchical-cache --tp 8", "the prefix cache", "--tp 8 --disable-radix-cache"),
        ("--enable-lmcache", "the prefix cache", "--disable-radix-cache"),
        ("--disable-radix-cache", "the prefix cache", None),
        ("--disaggregation-mode decode", "the prefix cache", None),
        ("--tp 8", "the hierarchical cache", None),
        ("--tp 8", "overlap scheduling", "--tp 8 --disable-overlap-schedule"),
        ("--disable-overlap-schedule", "overlap scheduling", None),
        (
            "--speculative-algo EAGLE --speculative-num-steps=3 --tp 8",
            "speculative decoding",
            "--tp 8",
        ),
        ("--kv-cache-dtype=fp8_e4m3", "the KV type", "--kv-cache-dtype auto"),
        ("--kv-cache-dtype bf16", "the KV type", None),
        (
            "--cuda-graph-backend-decode full --cuda-graph-config {}",
            "CUDA graphs",
            "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled",
        ),
        ("--disable-cuda-graph", "CUDA graphs", None),
        ("--chat-template v32.jinja --tp 8", "the chat template", "--tp 8"),
        (
            "--tool-call-parser deepseekv32 --model-path DeepSeek-V4",
            "the tool-call parser",
            "--model-path DeepSeek-V4 --tool-call-parser deepseekv4",
        ),
        ("--tool-call-parser deepseekv4 --model-path DeepSeek-V4", "the tool-call parser", None),
    ],
)
def test_a_suspect_changes_what_it_must_or_does_not_apply(flags, name, changed):
    assert changes(flags)[0].get(name) == changed


def test_the_real_engines_settings_leave_only_what_it_runs_with():
    reported = json.loads(shared("captures/healthy/server_info.json").read_text())
    assert list(changes("", reported, False)[0]) == ["overlap scheduling", "the prefix cache"]
    assert "the tool-call parser" in changes("", reported)[0]


def test_an_older_release_gets_its_own_flag_and_another_engine_gets_none():
    assert changes("", {"disable_cuda_graph": False})[0] == {"CUDA graphs": "--disable-cuda-graph"}
    assert changes("", {}) == ({}, [])


def test_a_cache_that_a_config_file_turns_on_is_out_of_reach_and_so_is_the_cache_below_it():
    reported = {"enable_hierarchical_cache": True, "disable_radix_cache": False}
    assert changes("--config a.yaml", reported) == (
        {},
        ["the hierarchical cache", "the prefix cache"],
    )


def test_named_suspects_set_replace_and_remove():
    command = shlex.split("env A=1 sglang --page-size 64 --lora-paths a b --enable-x")
    named = named_suspects(command, ["--page-size 1", "A=2"], ["--lora-paths", "enable-x"])
    assert shlex.join(changed_command(command, named)) == "env A=2 env sglang --page-size 1"


@pytest.mark.parametrize(
    ("changes", "removals", "message"),
    [
        (["page-size 1"], [], "takes a change such as"),
        ([""], [], "takes a change such as"),
        (["--a 'b"], [], "no closing quotation"),
        (["--port 1"], [], "cannot change the engine's --host, --port"),
        ([], ["--tp"], "has no --tp"),
        ([f"--a {n}" for n in range(25)], [], "the most is 24"),
    ],
)
def test_a_bad_suspect_is_refused(changes, removals, message):
    with pytest.raises(UserError, match=message):
        named_suspects(["sglang"], changes, removals)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bash -lc 'sglang --tp 8'", "shell's -c text"),
        ("sglang --nnodes 2", "several hosts"),
        ("sglang --disaggregation-mode decode", "give --router"),
        ("sglang --port x", "no port"),
    ],
)
def test_a_command_that_cannot_be_searched_is_refused(command, message):
    with pytest.raises(UserError, match=message):
        Bisection(command=tuple(shlex.split(command)), methods=(Method.PROBES,))


@pytest.mark.parametrize(
    "words",
    ["--api-key KEY", "--api-key=KEY", "--admin-api-key KEY", "--api-k KEY", "HF_TOKEN=KEY"],
)
@pytest.mark.parametrize("key", ["q7", "a long one!"])
def test_keys_are_hidden_and_change_no_fingerprint(words, key):
    def job(key):
        given = [word.replace("KEY", key) for word in words.split()]
        return Bisection(command=("env", *given, "--max-total-tokens", "4096"), methods=())

    assert shlex.split(shown(job(key).command)) == list(job("********").command)
    assert job(key).fingerprint == job("other").fingerprint and job(key).secrets == {key}


@pytest.mark.parametrize(
    ("kind", "has_request", "first"),
    [
        (None, False, Method.PROBES),
        (IncidentKind.CORRUPTION, False, Method.PROBES),
        (IncidentKind.WEDGE, False, Method.MASS_CANCEL),
        (IncidentKind.LEAK_SPIKE, True, Method.CAPTURE),
        (IncidentKind.LEAK_SPIKE, False, Method.WORKLOAD),
    ],
)
def test_the_first_method_suits_the_incident(kind, has_request, first):
    assert methods_for(kind, has_request=has_request)[0] is first
