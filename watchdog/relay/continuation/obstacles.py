"""The reasons why a stream cannot be continued. They are values of a metric's label."""

from enum import StrEnum


class Obstacle(StrEnum):
    CALL_DELIVERED = "call_delivered"
    """The client has some of a tool call, and the engine's parser cannot begin inside one."""
    GRAMMAR = "grammar"
    """A grammar knows only generated tokens, so it would begin the answer again."""
    SEVERAL_CHOICES = "several_choices"
    BAD_TEXT = "bad_text"
    """The client has text that is leaked markup or has degenerated."""
    OTHER_MODEL = "other_model"
    IGNORED = "ignored"
    """The engine would begin a new turn, or take the answer for a thought."""
    REFUSED = "refused"
    """The engine answered the request to continue with an error."""
    UNSUPPORTED = "unsupported"
    """The request or its response has a part that a continuation cannot carry."""
    FINISHED = "finished"
    """The client has the finish reason, and only the stream's last frames were lost."""
    TOO_LONG = "too_long"
    TOO_OFTEN = "too_often"
    NO_ENGINE = "no_engine"
    """Requests are not held, or no engine came back in time."""


class CannotContinue(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.value)
        self.obstacle = obstacle
