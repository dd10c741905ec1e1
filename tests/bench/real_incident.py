"""The incident on a real prefill/decode pair: a stale cache, then a cancel storm and a desync."""

import argparse
import contextlib
import json
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from support.clients import http
from support.real_engine import MODEL, START_LIMIT, real_pair
from support.waiting import wait_for

from .file_agents import CHAT_TEMPLATE, Agents, take_turn
from .incident_score import Run, report
from .pair_arms import with_watchdog, without_watchdog

ARMS = {"with": with_watchdog, "without": without_watchdog}
STALE = {"share": 0.15, "part": 0.5}
STORM, STORM_AFTER = 12, 5
_BEGAN = time.monotonic()


def say(text):
    print(f"{time.monotonic() - _BEGAN:6.0f} s  {text}\n", end="", flush=True)


def tell_of(turn):
    if not turn.is_as_asked:
        say(f"Asked for {turn.steps[-1]}, and got: {turn.error or (turn.text, turn.calls)}")


def cancel_storm(client):
    """Clients ask for long answers, and all give up at the same moment."""

    def give_up(_):
        with contextlib.suppress(openai.OpenAIError):
            client.chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": "Tell a story."}],
                max_tokens=400,
                timeout=STORM_AFTER,
                extra_body={"ignore_eos": True},
            )

    with ThreadPoolExecutor(STORM) as pool:
        list(pool.map(give_up, range(STORM)))


def play(pair, arm, fault, options):
    with Agents(arm.client, options.agents, tell_of) as agents:
        time.sleep(options.healthy_for)
        fault.write_text(json.dumps(STALE))
        stale_at = time.monotonic()
        say("The cache is stale.")
        time.sleep(options.stale_for)
        cancel_storm(arm.client)
        pair["decode"].process("scheduler_TP1").send_signal(signal.SIGUSR2)
        desync_at = time.monotonic()
        say(f"{STORM} clients have hung up, and decode is out of step.")
        wait_for(lambda: arm.loads and arm.loads[-1] > desync_at, START_LIMIT, "a restart")
        say("The pair has loaded.")
        wait_for(lambda: agents.all_served_since(arm.loads[-1]), START_LIMIT, "the agents")
        served_at = time.monotonic()
        say("Every agent has been served again.")
        time.sleep(options.healthy_for)
    turns = [turn for own in agents.turns for turn in own]
    # The restart has ended both faults, so the pair now gives a healthy engine's answers.
    odd = [turn for turn in turns if not turn.is_as_asked and not turn.error]
    with ThreadPoolExecutor(options.agents) as pool:
        again = pool.map(lambda turn: take_turn(arm.client, turn.steps, turn.stream), odd)
        healthy = {id(turn): answer for turn, answer in zip(odd, again, strict=True)}
    return Run(turns, healthy, stale_at, desync_at, served_at)


def run_arm(name, pair, folder, options):
    def end_staleness():
        say("The pair is being restarted.")
        (folder / "stale").unlink(missing_ok=True)

    for server in pair.values():
        http.post(f"{server.url}/flush_cache")
    with ARMS[name](pair, end_staleness) as arm:
        say(f"The arm {name} the watchdog begins.")
        try:
            run = play(pair, arm, folder / "stale", options)
            print(
                f"\n{name.capitalize()} the watchdog", *report(run, arm), "", sep="\n", flush=True
            )
        finally:
            if arm.product:
                (folder / "watchdog.log").write_text(arm.product.log())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arm", choices=ARMS, help="run only with or only without the watchdog")
    parser.add_argument("--agents", type=int, default=4)
    parser.add_argument("--healthy-for", type=float, default=30, help="seconds, before and after")
    parser.add_argument("--stale-for", type=float, default=330, help="seconds before the storm")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.logs or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "stale").unlink(missing_ok=True)
        os.environ["ENGINE_STALE_CACHE"] = str(folder / "stale")
        (template := folder / "chat.jinja").write_text(CHAT_TEMPLATE)
        flags = ["--tp", "2", "--enable-cache-report", "--tool-call-parser", "pythonic"]
        with real_pair(folder, *flags, "--chat-template", str(template), router=False) as pair:
            for name in [options.arm] if options.arm else ARMS:
                run_arm(name, pair, folder, options)


if __name__ == "__main__":
    main()
