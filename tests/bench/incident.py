"""An agent workload: 80 agents, 15 rounds, 10 tools and 15% bad turns, without and with repair."""

import argparse
import asyncio
import json
from collections import Counter

import jsonschema
import openai

from sglang_watchdog.forensics.trials.workload import TOOLS
from support.product import Product
from support.simulator import Simulator

AGENTS, ROUNDS = 80, 15
MIX = {"leak": 45, "decay": 25, "cut_off": 5, "loop": 5, "swallowed": 10, "broken_call": 10}
ROWS = [f"{form}-{mode}" for form in ("streamed", "whole") for mode in ("observe", "repair")]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}


def is_valid(call):
    try:
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    except (ValueError, KeyError, jsonschema.ValidationError):
        return False
    return True


async def converse(client, number, stream, counts):
    messages = [{"role": "user", "content": f"Fix ticket {number}."}]
    for _ in range(ROUNDS):
        request = {"model": "simulated", "messages": messages, "tools": TOOLS}
        if stream:
            async with client.chat.completions.stream(**request) as events:
                async for _ in events:
                    pass
                message = events.current_completion_snapshot.choices[0].message
        else:
            message = (await client.chat.completions.create(**request)).choices[0].message
        calls = message.tool_calls or []
        good = {(call.function.name, call.function.arguments) for call in calls if is_valid(call)}
        counts.update(turns=1, lost=not good, wrong=len(calls) - len(good))
        messages += [
            {"role": "assistant", "content": message.content or ""},
            {"role": "user", "content": "Go on."},
        ]


async def play(url, stream):
    counts = Counter()
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        await asyncio.gather(
            *(converse(client, number, stream, counts) for number in range(AGENTS))
        )
    return counts


def second_answers(product):
    """How each retry and continuation ended. All but `succeeded` leave a turn lost."""
    counts = {
        f"{sample.labels['action']} {sample.labels['outcome']}": int(sample.value)
        for sample in product.samples()
        if sample.name == "sglang_watchdog_repairs_total"
        and sample.labels["action"] in ("retry", "continue")
    }
    return {name: count for name, count in sorted(counts.items()) if count}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--only", choices=ROWS, help="run one row")
    options = parser.parse_args()
    print(f"The mix of bad turns, in percent: {MIX}")
    with Simulator() as engine:
        for row in [options.only] if options.only else ROWS:
            (form, mode), counts, answers = row.split("-"), Counter(), Counter()
            for seed in options.seeds:
                engine.reset()
                engine.set(bad_share=0.15, mix=MIX, seed=seed)
                with Product(engine.url, "--mode", mode) as product:
                    counts += asyncio.run(play(product.url, form == "streamed"))
                    answers.update(second_answers(product))
            print(
                f"{form:9}{mode:8} {counts['lost']:4} of {counts['turns']} turns lost "
                f"({counts['lost'] / counts['turns']:.2%}), {counts['wrong']} invalid or "
                f"doubled calls, second answers: {dict(answers)}"
            )


if __name__ == "__main__":
    main()
