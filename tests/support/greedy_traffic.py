"""Greedy requests through the `openai` SDK, whose answers a fault must not change."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise

from .real_engine import MODEL, START_LIMIT
from .waiting import wait_for

STORIES = [f"Tell a long story about a {hero}." for hero in ("fox", "ship", "king", "robot")]
QUESTION = "Name a fruit."
STORY_TOKENS, ANSWER_TOKENS = 24, 3


@dataclass
class Answer:
    """Two are equal if a client could tell them apart only by their timing."""

    text: str = ""
    finish_reasons: list[str] = field(default_factory=list)
    usage: tuple[int, int] | None = None
    id_count: int = 1
    arrivals: list[float] = field(default_factory=list, compare=False, repr=False)

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in pairwise(self.arrivals))


class GreedyTraffic:
    """On entry it records the undisturbed answers. The client's retries must be off."""

    def __init__(self, client):
        assert client.max_retries == 0
        self._create = client.chat.completions.create
        self._pool = ThreadPoolExecutor(64)
        self._sent, self._stories = [], []

    def __enter__(self):
        self.open_streams()
        self._send(QUESTION, ANSWER_TOKENS, stream=False)
        self._undisturbed = {prompt: done.result() for prompt, done in self._sent}
        self._sent.clear()
        return self

    def __exit__(self, *_):
        self._pool.shutdown(wait=False, cancel_futures=True)

    def open_streams(self):
        """Begin a stream for each story, and return once all have some text."""
        self._stories = [self._send(story, STORY_TOKENS, stream=True) for story in STORIES]

        def begun():
            for _, done in self._sent:
                if done.done():
                    done.result()
            return all(len(story.arrivals) >= 3 for story in self._stories)

        wait_for(begun, START_LIMIT, "the streams to begin")

    def ask(self, pairs=2):
        """Send this many short streamed requests, and as many whole ones."""
        for stream in (True, False) * pairs:
            self._send(QUESTION, ANSWER_TOKENS, stream=stream)

    def assert_nothing_lost(self):
        """Wait for every answer, and print each story's longest pause."""
        answers = [done.exception(START_LIMIT) or done.result() for _, done in self._sent]
        pauses = ", ".join(f"{story.longest_pause:.1f}" for story in self._stories)
        print(f"\n{len(answers)} requests. The open streams paused for {pauses} s.")
        assert answers == [self._undisturbed[prompt] for prompt, _ in self._sent]

    def _send(self, prompt, tokens, *, stream):
        request = {"model": MODEL, "messages": [{"role": "user", "content": prompt}]}
        request |= {"max_tokens": tokens, "temperature": 0}
        answer, read = Answer(), self._read_stream if stream else self._read_whole
        self._sent.append((prompt, self._pool.submit(read, request, answer)))
        return answer

    def _read_whole(self, request, answer):
        whole = self._create(**request)
        [choice] = whole.choices
        answer.text, answer.finish_reasons = choice.message.content, [choice.finish_reason]
        answer.usage = whole.usage.prompt_tokens, whole.usage.completion_tokens
        return answer

    def _read_stream(self, request, answer):
        ids = set()
        for chunk in self._create(**request, stream=True, stream_options={"include_usage": True}):
            ids.add(chunk.id)
            if chunk.usage:
                answer.usage = chunk.usage.prompt_tokens, chunk.usage.completion_tokens
            for choice in chunk.choices:
                if choice.delta.content:
                    answer.text += choice.delta.content
                    answer.arrivals.append(time.monotonic())
                if choice.finish_reason:
                    answer.finish_reasons.append(choice.finish_reason)
        answer.id_count = len(ids)
        return answer
