"""The formats that write arguments in brackets, as JSON does."""

from .syntax import JSON_NEXT, NAME, NEVER, RECIPIENT, RECIPIENT_IN_BLOCK, SPACE, Dialect, Notation

_DEEPSEEK = r"<[|｜]tool[▁_ ]{}[|｜]>"
_FUNCTION = r"[A-Za-z_][\w.-]{0,95}"
_PYTHON_TAG = r"<\|(?:tool_call_start|python_start|python_end)\|>"
_GEMMA_TAG = r'<\|tool_call>|<tool_call\|>|<\|"\|>'
_GIGACHAT = rf"(?:<\|message_sep\|>{SPACE}function call)?<\|role_sep\|>|<\|function_call\|>"
_INKLING = rf"(?:<\|message_model\|>(?:{NAME})?)?<\|content_invoke_tool"


def _wrapped_json(
    name: str, opener: str, closer: str, notation: Notation = Notation.JSON
) -> Dialect:
    """A dialect that puts whole calls, in JSON, between two special tokens."""
    tag = f"{opener}|{closer}"
    return Dialect(name, signature=tag, tag=tag, opener=opener + JSON_NEXT, notation=notation)


_DEEPSEEK_CALL, _DEEPSEEK_SEP = _DEEPSEEK.format("call▁begin"), _DEEPSEEK.format("sep")
_DEEPSEEK_V31 = Dialect(
    "deepseek_v31",  # Step 3 spells the same tokens with underscores.
    signature=_DEEPSEEK.format("(?:(?:calls?|outputs?)▁(?:begin|end)|sep)")
    + r"|<｜tool_(?:calls?_(?:begin|end)|sep)｜>",
    tag=rf"(?:```{SPACE})?<[|｜]tool▁[a-z▁]{{3,16}}[|｜]>|<｜tool_[a-z_]{{3,16}}｜>",
    opener=rf"{_DEEPSEEK_CALL}(?P<name>{NAME}){_DEEPSEEK_SEP}{JSON_NEXT}",
)
_HERMES = Dialect(
    "hermes",  # Qwen 2.5 and 3 too.
    signature=rf"</?tool_call>|<function_call>{SPACE}\{{",
    tag=r"</?(?:tool|function)_call>",
    opener=f"<tool_call>{JSON_NEXT}",
)
_PYTHON_NEXT = rf"{SPACE}(?=(?:\[{SPACE})?{_FUNCTION}\()"
_LFM2 = Dialect(
    "lfm2",  # Its closer is also one of Kimi's tokens.
    signature=_PYTHON_TAG,
    tag=_PYTHON_TAG,
    opener=rf"<\|tool_call_start\|>{_PYTHON_NEXT}",
    notation=Notation.PYTHON,
)
BRACKET_DIALECTS = (
    _DEEPSEEK_V31.variant(
        "deepseek_v3",  # R1 too.
        opener=rf"{_DEEPSEEK_CALL}function{_DEEPSEEK_SEP}(?P<name>{NAME}){SPACE}```json{JSON_NEXT}",
    ),
    _DEEPSEEK_V31,
    _HERMES,
    _HERMES.variant("dots_json", opener=f"<dots_function_call>{JSON_NEXT}"),
    _HERMES.variant("k2_horizon_json", opener=rf"<ifm\|tool_call>{JSON_NEXT}"),
    _HERMES.variant("tagged_json", opener=f"<(?:tool_calls|function_call)>{JSON_NEXT}"),
    Dialect(
        "kimi",
        signature=r"<\|tool_call(?:s_section|_argument)?_(?:begin|end)\|>",
        tag=r"<\|tool_call(?:s_section|_argument)?_(?:begin|end)\|>",
        opener=rf"<\|tool_call_begin\|>{SPACE}(?:functions\.)?(?P<name>[\w./-]{{1,96}}):\d{{1,6}}{SPACE}"
        rf"<\|tool_call_argument_begin\|>{JSON_NEXT}",
    ),
    Dialect(
        "mistral",
        signature=r"\[TOOL_CALLS\]",
        tag=r"\[(?:TOOL_CALLS|ARGS)\]",
        opener=rf"\[TOOL_CALLS\](?:{SPACE}(?P<name>{NAME})(?:\[CALL_ID\]\w{{1,32}})?(?:\[ARGS\])?)?"
        + JSON_NEXT,
    ),
    Dialect(
        "llama3",
        signature=r"<\|python_tag\|>",
        tag=r"<\|python_tag\|>",
        opener=rf'<\|python_tag\|>{JSON_NEXT}|;{SPACE}(?=\{{"name")',
    ),
    Dialect(
        "gpt_oss",
        signature=r"(?:<\|start\|>assistant)?<\|channel\|>(?:commentary|analysis) to="
        rf"|{RECIPIENT}(?:functions\.|{NAME} ?<\|(?:channel|constrain)\|>)"
        r"|<\|(?:call|constrain)\|>",
        tag=r"<\|(?:call|constrain)\|>"
        r"|(?:<\|start\|>assistant)?<\|channel\|>\w{1,12} to=[\w.]{0,96}"
        rf"|<\|start\|>assistant to=(?!(?:self|user)<)| ?to=(?:functions\.|{NAME}(?= ?<\|c))",
        opener=rf"(?:(?:<\|start\|>assistant)?<\|channel\|>(?:commentary|analysis) to="
        rf"|{RECIPIENT_IN_BLOCK})"
        rf"functions\.(?P<name>{NAME})(?: ?<\|channel\|>(?:commentary|analysis))? ?"
        rf"(?:<\|constrain\|> ?)?(?:json|code)?<\|message\|>{JSON_NEXT}",
    ),
    Dialect(
        "gpt_oss_stripped",  # Without special tokens, the end of a name is uncertain.
        signature=r"=(?<=(?:commentary|analysis|assistant) to=)functions\.",
        tag=r"=functions\.",
        opener=rf"=functions\.(?P<name>{NAME}) ?(?:json|code)?{JSON_NEXT}",
    ),
    Dialect(
        "gemma4",
        signature=_GEMMA_TAG,
        tag=_GEMMA_TAG,
        opener=rf"<\|tool_call>{SPACE}call:(?P<name>{NAME})(?=\{{)",
        notation=Notation.GEMMA,
    ),
    _LFM2,
    _LFM2.variant("llama4", opener=rf"<\|python_start\|>{_PYTHON_NEXT}"),
    Dialect("lfm2_json", NEVER, NEVER, opener=rf"<\|tool_call_start\|>{JSON_NEXT}"),
    _wrapped_json("cohere", r"<\|START_ACTION\|>", r"<\|END_ACTION\|>"),
    _wrapped_json("apertus", r"<\|tools_prefix\|>", r"<\|tools_suffix\|>", Notation.KEYED_JSON),
    Dialect(
        "internlm",
        signature=r"<\|action_(?:start|end)\|>",
        tag=r"<\|(?:action_start|action_end|plugin)\|>",
        opener=rf"<\|action_start\|>{SPACE}<\|plugin\|>{JSON_NEXT}",
    ),
    Dialect(
        "gigachat3",
        signature=_GIGACHAT,
        tag=_GIGACHAT,
        # A call of GigaChat's always has arguments, even if they are empty.
        opener=rf'(?:{_GIGACHAT}){JSON_NEXT}(?!\{{{SPACE}"name": ?"{NAME}"{SPACE}\}})',
    ),
    Dialect(
        "inkling",
        signature=_INKLING,
        tag=rf"{_INKLING}(?:_json|_text)?\|>",
        opener=rf"(?:<\|end_message\|>)?{_INKLING}_json\|>{JSON_NEXT}",
        all_or_none=True,
    ),
    Dialect(
        "pythonic",
        signature=rf"\A\[{SPACE}(?P<tool>{_FUNCTION})\({SPACE}(?:\w{{1,64}} ?=|\) ?[,\]])",
        tag=NEVER,
        opener=NEVER,
        notation=Notation.PYTHON,
        bare=True,
    ),
    Dialect(
        "json",  # Llama 3 may leave out its token.
        signature=rf'\A\{{{SPACE}(?:"type": ?"function",{SPACE})?'
        rf'"name": ?"(?P<tool>{NAME})",{SPACE}"(?:arguments|parameters)" ?:',
        tag=NEVER,
        opener=NEVER,
        bare=True,
    ),
)
