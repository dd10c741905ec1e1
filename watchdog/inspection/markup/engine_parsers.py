"""What each of SGLang's parsers reads, in our terms. The names are those of 0.5.23 and 1.0.1.

Tests against the real engine fail if it has another parser, or if one reads a dialect differently.
"""

from typing import NamedTuple


class ToolParser(NamedTuple):
    dialects: frozenset[str]
    """The names of the dialects from which it makes calls."""
    vocabularies: tuple[str, ...]
    """The keys in `tokens.VOCABULARIES` that hold the control tokens of its models."""


# Each row has parsers, their dialects and their vocabularies.
_TOOL_PARSERS = (
    ("apertus2509", "apertus", "apertus"),
    ("beam", "beam", "harmony"),
    ("cohere_command4", "cohere", "cohere"),
    ("deepseekv3", "deepseek_v3", "deepseek think"),
    ("deepseekv31", "deepseek_v31", "deepseek think"),
    ("deepseekv32 deepseekv4 deepseekv41", "dsml dsml_stripped", "deepseek think"),
    ("dots", "dots dots_json invoke", "think"),
    ("ergo", "", "ergo"),  # It reads token ids, so no text is a call.
    ("ernie55", "ernie invoke", "ernie"),
    ("flint ling3 poolside_v1", "glm glm47", "think"),
    ("gemma4", "gemma4", "gemma"),
    ("gigachat3", "gigachat3", "gigachat"),
    ("gigachat35 gigachat4", "gcml", "gigachat think"),
    ("glm glm45", "glm", "glm think"),
    ("glm47", "glm47", "glm think"),
    ("gpt-oss", "gpt_oss", "harmony"),
    ("hermes qwen qwen25 trinity", "hermes", "chatml think"),
    ("hunyuan", "hunyuan", "hunyuan think"),
    ("inkling inkling2", "inkling", "inkling"),
    ("interns1", "internlm", "chatml think"),
    ("iquest_q1", "iquest", "think"),
    ("k2_horizon", "k2_horizon k2_horizon_json", "k2_horizon"),
    ("kimi_k2", "kimi", "chatml kimi think"),
    ("kimi_k3", "kimi_k3", "kimi_k3"),
    ("lfm2", "lfm2 lfm2_json", "chatml think"),
    ("llama3", "llama3 json", "llama"),
    ("mimo", "mimo", "chatml think"),
    ("minicpm5", "minicpm5", "chatml think"),
    ("minimax-m2", "minimax_m2 invoke", "minimax think"),
    ("minimax-m3", "minimax_m3", "minimax"),
    ("mistral", "mistral", "mistral"),
    ("muse", "muse", "llama muse"),
    ("pythonic", "pythonic llama4", "llama"),
    (
        "qwen3_coder granite_toolcall_parser nanbeige step3p5 step5",
        "qwen3_coder mimo",
        "chatml think",
    ),
    ("qwen4", "qwen3_coder", "chatml think"),
    ("spark25", "glm47", "think"),
    ("step3", "step3", "deepseek think"),
    ("xing4_0", "xing hermes", "think"),
    ("zyphra_xml", "zyphra", "chatml think"),
)
_REASONING_PARSERS_BY_TAGS = {
    ("<think>", "</think>"): "deepseek-r1 deepseek-v3 deepseek-v4 deepseek-v41 dots flint "
    "gigachat35 gigachat4 glm45 granite_thinking_parser hunyuan interns1 iquest_q1 kimi_k2 ling3 "
    "mimo minimax minimax-append-think nanbeige nemotron_3 poolside_v1 qwen3 qwen3-thinking qwen4 "
    "step3 step3p5 step5 xing4_0",
    ("<|inner_prefix|>", "<|inner_suffix|>"): "apertus2509",
    ("<|channel|>analysis<|message|>", "<|end|>"): "beam gpt-oss",
    ("<|START_THINKING|>", "<|END_THINKING|>"): "cohere_command4",
    ("<ctrl1>", "<ctrl2>"): "ergo",
    ("<ernie:think>", "</ernie:think>"): "ernie55",
    ("<|channel>thought\n", "<channel|>"): "gemma4",
    ("<|message_model|><|content_thinking|>", "<|end_message|>"): "inkling",
    ("<ifm|think>", "</ifm|think>"): "k2_horizon",
    ("◁think▷", "◁/think▷"): "kimi",
    ("<|open|>think<|sep|>", "<|close|>think<|sep|>"): "kimi_k3",
    ("<mm:think>", "</mm:think>"): "minimax-m3",
    ("[THINK]", "[/THINK]"): "mistral",
    (" to=self<|message|>", "<|eom|>"): "muse",
}

TOOL_PARSERS = {
    parser: ToolParser(frozenset(dialects.split()), tuple(vocabularies.split()))
    for parsers, dialects, vocabularies in _TOOL_PARSERS
    for parser in parsers.split()
}
REASONING_PARSERS = {
    parser: tags
    for tags, parsers in _REASONING_PARSERS_BY_TAGS.items()
    for parser in parsers.split()
}
"""The tags that open and close thinking for each reasoning parser."""
WITHOUT_FORMAT = frozenset({"auto", "response_template"})
"""Parsers that take their format from the model's own files."""
