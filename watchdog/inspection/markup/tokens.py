"""The thinking tags and control tokens of each model family."""

from typing import NamedTuple

from .syntax import RECIPIENT

MESSAGE_ENDS = ("<|end|>", "<|eom|>", "<|eot|>", "<|end_message|>")
"""Each closes thinking that was opened as a message, and is a stray token anywhere else."""
_HARMONY_THINKS = r"(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>"
_MUSE_THINKS = rf"{RECIPIENT}self<\|message\|>"
_INKLING_THINKS = r"(?:<\|message_model\|>)?<\|content_thinking\|>"
THINKING_MESSAGE = f"{_HARMONY_THINKS}|{_MUSE_THINKS}|{_INKLING_THINKS}"
USER_MESSAGE = rf"{RECIPIENT}user<\|message\|>"
"""Opens a message of Muse's to the user. Nothing in it is a call."""

LONG_OPEN, LONG_CLOSE = "<thinking", "</thinking>"
"""Applications ask for this pair. Only a closer that nothing opened or asked for is a leak."""
STRIPPED_OPEN = r"\Aanalysis(?=[\p{Lu}\p{Lo}])"
STRIPPED_CLOSE = "assistantfinal"
"""What is left of gpt-oss's channels without their special tokens. The opener may be the start of
an identifier, so it proves nothing until the closer comes."""
END_OF_SEQUENCE = r"(?<!<s[ >][\s\S]{0,150})</s>"
"""In HTML, `</s>` ends struck-out text."""


class Vocabulary(NamedTuple):
    """Patterns for the control tokens of one family. An empty one stands for none."""

    stray: str = ""
    think_open: str = ""
    think_close: str = ""
    others: str = ""
    """Those of the tokens above, whose meaning depends on the text before them."""


def _in_bars(names: str) -> str:
    return rf"<[|｜](?:{names})[|｜]>"


def _thinks_in(element: str, stray: str = "") -> Vocabulary:
    return Vocabulary(stray, f"<{element}>", f"</{element}>")


VOCABULARIES = {
    "think": _thinks_in("think"),
    "apertus": Vocabulary(
        _in_bars("(?:assistant|user)_(?:start|end)"), r"<\|inner_prefix\|>", r"<\|inner_suffix\|>"
    ),
    "chatml": Vocabulary(_in_bars("im_(?:start|end)|endoftext")),
    "cohere": Vocabulary(
        _in_bars("(?:START|END)_(?:TEXT|RESPONSE|OF_TURN_TOKEN)|CHATBOT_TOKEN"),
        r"<\|START_THINKING\|>",
        r"<\|END_THINKING\|>",
    ),
    "deepseek": Vocabulary(
        _in_bars(
            "(?:begin|end)▁of▁sentence|▁pad▁|User|Assistant|System|end_of_query|latest_reminder"
            r"|place▁holder▁no▁\d{1,4}|EOT"
        )
    ),
    "ergo": Vocabulary(r"<ctrl\d{1,4}>", "<ctrl1>", "<ctrl2>"),
    "ernie": _thinks_in("ernie:think", _in_bars("ernie:im_(?:start|end)|ERNIE_MASK")),
    "gemma": Vocabulary(
        r"<(?:start|end)_of_turn>|<\|turn>(?:(?:model|user)\n)?|<turn\|>"
        r"|<\|tool_response>|<tool_response\|>|<unused\d{1,4}>",
        r"<\|channel>(?:thought\n)?",
        r"<channel\|>",
    ),
    "gigachat": Vocabulary(_in_bars("message_sep")),
    "glm": Vocabulary(_in_bars("user|assistant|observation|endoftext")),
    "harmony": Vocabulary(
        r"(?:<\|start\|>assistant)?<\|channel\|>(?:final|commentary)<\|message\|>"
        r"|<\|start\|>assistant|" + _in_bars(r"end|return|endoftext|reserved_\d{1,6}"),
        others=f"{_HARMONY_THINKS}|{STRIPPED_CLOSE}",
    ),
    "hunyuan": _thinks_in(r"think:[\w-]{1,24}", _in_bars(r"hy_[\w▁:]{1,40}")),
    "inkling": Vocabulary(
        _in_bars(
            "message_(?:model|user|system|tool)|end_message"
            "|content_(?:text|xml|tool_error|model_end_sampling)"
        ),
        others=_INKLING_THINKS,
    ),
    "k2_horizon": _thinks_in(r"ifm\|think(?:_fast(?:er)?)?"),
    "kimi": Vocabulary(_in_bars("im_(?:middle|assistant|user)"), "◁think▷", "◁/think▷"),
    "kimi_k3": Vocabulary(
        r"<\|(?:open|close)\|>(?:response|message)<\|sep\|>|" + _in_bars("end_of_msg"),
        r"<\|open\|>think<\|sep\|>",
        r"<\|close\|>think<\|sep\|>",
    ),
    "llama": Vocabulary(
        _in_bars(
            "eo[tm](?:_id)?|(?:begin|end)_of_text|(?:start|end)_header_id"
            r"|reserved_special_token_\d{1,6}"
        )
    ),
    "minimax": _thinks_in("mm:think", r"\[e~\["),
    "mistral": Vocabulary(r"\[/?INST\]|<SPECIAL_\d{1,4}>", r"\[THINK\]", r"\[/THINK\]", "</s>"),
    "muse": Vocabulary(r"<\|start\|>assistant", others=f"{_MUSE_THINKS}|{USER_MESSAGE}"),
    "seed": _thinks_in("seed:think", "<seed:[be]os>"),
}
STRAY, THINK_OPEN, THINK_CLOSE, _ = (
    "|".join(filter(None, patterns)) for patterns in zip(*VOCABULARIES.values(), strict=True)
)
