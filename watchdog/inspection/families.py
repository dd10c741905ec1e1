"""Which of SGLang's parsers belong to which model."""

import re
from typing import NamedTuple


class Family(NamedTuple):
    name: str
    pattern: str
    """A regular expression, searched for in a name in lower case and without punctuation."""
    tool_parsers: tuple[str, ...]
    """The first is the one to recommend."""
    reasoning_parsers: tuple[str, ...] = ()
    """Empty where some of the family's models do not think."""
    own_encoder: bool = False
    """SGLang renders the prompt in code, and the model has no Jinja template."""


# The more specific pattern comes first. The parsers' names are those of SGLang 0.5.23.
FAMILIES = (
    Family("DeepSeek-V4.1", "deepseekv41", ("deepseekv41",), ("deepseek-v41",), True),
    Family("DeepSeek-V4", "deepseekv4", ("deepseekv4",), ("deepseek-v4",), True),
    Family("DeepSeek-V3.2-Exp", "deepseekv32exp", ("deepseekv31",), ("deepseek-v3",)),
    Family("DeepSeek-V3.2", "deepseekv32", ("deepseekv32",), ("deepseek-v3",), True),
    Family("DeepSeek-V3.1", "deepseekv31", ("deepseekv31",), ("deepseek-v3",)),
    Family("DeepSeek-R1", "deepseekr1(?!.*(distill|qwen))", ("deepseekv3",), ("deepseek-r1",)),
    Family("DeepSeek-V3-0324", "deepseekv30324", ("deepseekv3",)),
    Family("Kimi K3", "kimik3", ("kimi_k3",), ("kimi_k3",), True),
    Family("Kimi K2", "kimik2", ("kimi_k2",)),
    Family("GLM-4.7 and later", "glm(47|5)|glmmoedsa", ("glm47",), ("glm45",)),
    Family("GLM-4.5 and 4.6", "glm4[56]", ("glm", "glm45"), ("glm45",)),
    Family("gpt-oss", "gptoss", ("gpt-oss",), ("gpt-oss",)),
    Family("MiniMax-M3", "minimaxm3", ("minimax-m3",), ("minimax-m3",)),
    Family("MiniMax-M2", "minimaxm2", ("minimax-m2",), ("minimax-append-think", "minimax")),
    Family("Qwen3-Coder", "qwen3coder", ("qwen3_coder",)),
    Family("Qwen3.5", "qwen35(for|moe)", ("qwen3_coder",)),
    # Not every release has its own parser. With `auto`, SGLang chooses by the chat template.
    Family("Qwen4", "qwen4exp", ("auto", "qwen4", "qwen3_coder", "qwen", "qwen25", "hermes")),
    Family("Qwen", "qwen[23]", ("qwen", "qwen25", "hermes", "qwen3_coder")),
    Family("Gemma 4", "gemma4", ("gemma4",)),
)

# Parsers that only one maker's models are trained for, and what their architectures are called.
_MAKERS = {
    "deepseek": ("DeepSeek", ("deepseek",)),
    "kimi": ("Kimi", ("kimi", "deepseek")),
    "glm": ("GLM", ("glm",)),
    "minimax": ("MiniMax", ("minimax",)),
    "gpt-oss": ("gpt-oss", ("gptoss",)),
}


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def family_of(architecture: str, model_path: str) -> Family | None:
    """Find a model's family from its architecture and its checkpoint's name.

    The name is needed because several families share an architecture (DeepSeek-V3.1, R1 and
    Kimi K2 do). It is ignored if the architecture shows that the model is not that maker's.
    """
    architecture = _plain(architecture)
    for family in FAMILIES:
        if re.search(family.pattern, architecture):
            return family
        named = re.search(family.pattern, _plain(model_path))
        if named and not foreign_maker(family.tool_parsers[0], architecture):
            return family
    return None


def foreign_maker(parser: str, architecture: str) -> str | None:
    """The parser's maker, if the architecture is known and is not one of that maker's."""
    for prefix, (maker, names) in _MAKERS.items():
        if architecture and parser.startswith(prefix):
            return None if any(name in _plain(architecture) for name in names) else maker
    return None
