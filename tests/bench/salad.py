"""How much token salad the inspector finds, and what it flags among real answers."""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

from support.judging import judge

from .vocabularies import random_text, read_tokens, subsets

OPENING = "Let the dough rest in a warm place, and bake it when its top begins to crack. " * 4


def findings_of(answer, prompt="How long should I proof a rye loaf?"):
    return judge(answer, {"messages": [{"role": "user", "content": prompt}]}).findings


def recall(options):
    rng, total = random.Random(options.seed), Counter()
    for path in options.vocabularies:
        for name, tokens in subsets(read_tokens(path)).items():
            found = Counter()
            for _ in range(options.each):
                opening = OPENING[: rng.randrange(len(OPENING))] if options.after_prose else ""
                findings = findings_of(opening + random_text(tokens, options.size, rng))
                found[str(findings[0].cause) if findings else "missed"] += 1
            print(f"{path.stem}, {name}: {dict(found)}")
            total += found
    print(f"{100 - 100 * total['missed'] / total.total():.1f}% of {total.total()} found")


def alarms(options):
    found = Counter()
    with options.answers.open() as lines:
        for number, line in enumerate(lines, 1):
            entry = json.loads(line)
            findings = findings_of(entry["answer"], entry["prompt"])
            found[str(findings[0].cause) if findings else "clean"] += 1
            for first in findings[:1]:
                text = entry["answer"][first.offset : first.offset + 400]
                print(f"line {number}: {first.cause} ({first.detail}): {text!r}")
    print(f"{found.total()} answers: {dict(found)}")
    print("Read what was flagged: some real answers are degenerate.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("recall", help="judge random tokens of real vocabularies")
    command.add_argument("vocabularies", nargs="+", type=Path, help="tokenizer.json or *.tiktoken")
    command.add_argument("--each", type=int, default=50, help="samples of each set of scripts")
    command.add_argument("--size", type=int, default=400, help="characters of salad")
    command.add_argument("--after-prose", action="store_true", help="begin with clean text")
    command.add_argument("--seed", type=int, default=1)
    command.set_defaults(run=recall)
    command = commands.add_parser("alarms", help="judge saved answers")
    command.add_argument("answers", type=Path, help='JSONL: {"prompt": ..., "answer": ...}')
    command.set_defaults(run=alarms)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
