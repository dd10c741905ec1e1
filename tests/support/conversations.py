"""Clients that talk with the real engine, and learn later which answers were wrong."""

import contextlib
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from random import Random

import httpx

from .real_engine import MODEL

WORDS = """
Alice Bob Carol David Erin Frank Grace Henry Irene Jack Karen Leo
Paris Rome Oslo Lima Cairo Tokyo Berlin Madrid Dublin Vienna Boston Sydney
baker pilot nurse farmer judge singer doctor teacher painter driver lawyer dancer
bicycle piano garden parrot canoe camera tractor violin cottage kite boat horse
"""
NAMES, CITIES, JOBS, THINGS = map(str.split, WORDS.strip().splitlines())
CHAT = "/v1/chat/completions"
TURNS = 5


@dataclass
class Answered:
    request: dict
    request_id: str
    text: str
    at: float


def facts(random, *, long=False):
    """About 140 tokens, or 440 if `long`, which is more than any probe of this model has."""
    pick = partial(random.sample, k=len(NAMES))
    people = zip(NAMES, pick(JOBS), pick(CITIES), strict=True)
    told = [f"{name} is a {job} who lives in {city}." for name, job, city in people]
    for verb in ("owns", "wants", "has sold", "has borrowed") * long:
        told += [f"{n} {verb} a {thing}." for n, thing in zip(NAMES, pick(THINGS), strict=True)]
    return f"Answer from these facts in one sentence. {' '.join(told)}"


def ask(url, request, headers=None):
    reply = httpx.post(url + CHAT, json=request, headers=headers, timeout=900).raise_for_status()
    return reply.json()["choices"][0]["message"]["content"] or ""


@contextlib.contextmanager
def conversations(url, seed, clients=4, *, long=False, temperatures=(0,)):
    """Each client asks its next question as soon as it has an answer. Yields the growing list."""
    stop, answered = threading.Event(), []

    def client(number):
        random = Random(f"{seed} {number}")
        while not stop.is_set():
            messages = [{"role": "system", "content": facts(random, long=long)}]
            for _ in range(TURNS):
                question = random.choice(["Where does {} live?", "What is the job of {}?"])
                messages.append({"role": "user", "content": question.format(random.choice(NAMES))})
                request = {"model": MODEL, "messages": list(messages), "max_tokens": 16}
                request |= {"temperature": random.choice(temperatures), "user": f"client {number}"}
                request_id = uuid.uuid4().hex
                text = ask(url, request, {"X-Request-Id": request_id})
                answered.append(Answered(request, request_id, text, time.monotonic()))
                messages.append({"role": "assistant", "content": text})
                if stop.is_set():
                    return

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, number) for number in range(clients)]
        try:
            yield answered
        finally:
            stop.set()
        for each in running:
            each.result()


def wrong_among(answered, url):
    """Those that the engine answers otherwise now. It must be sound, and have been flushed."""
    with ThreadPoolExecutor(4) as pool:
        right = pool.map(lambda each: ask(url, each.request), answered)
        return [each for each, text in zip(answered, right, strict=True) if text != each.text]
