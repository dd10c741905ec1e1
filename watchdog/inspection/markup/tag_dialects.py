"""The formats that write each argument between tags, as SGLang's parsers read them."""

from dataclasses import replace

from .syntax import (
    NAME,
    NEVER,
    RECIPIENT,
    RECIPIENT_IN_BLOCK,
    SPACE,
    Dialect,
    Notation,
    Padding,
    TagSyntax,
)

_BARS = r"(?:[|｜‖│] ?){1,3}"
_MARK = rf"(?: ?{_BARS}\n?(?:DSML|dsml)(?: ?{_BARS})?| ?DSML ?{_BARS}|dsml:)\s{{0,2}}"
"""DSML's marker, with any kind and number of bars."""
_WORD = r"(?:tool|func|call|inv|param)"
_WRAPPER = r"(?:tool_?calls|function_?calls| calls)"
_REST = r"""[\w:-]{0,36}(?:\s{1,4}\w{1,16}=["'][^"'<>\n]{0,64}["']){0,2}(?: ?/?>)?"""
_ATTRIBUTE = rf"""\s{{1,4}}name=["'](?P<name>{NAME})["']\s{{0,4}}(?P<empty>/)?>"""
_PARAMETER = (
    r"""parameter\s{1,4}name=["'](?P<key>[^"'<>\n]{1,96})["']"""
    r"""(?:\s{1,4}string=["'](?P<string>true|false)["'])?\s{0,4}>"""
)
_KEY = r"(?P<key>[^<>\n]{1,96})"
_VENDOR_WRAPPER = r"(?:(?:minimax|ernie):tool_call|dots_function_call)"
_VERSION = r"(?::[\w-]{1,24})"
"""Some Hunyuan releases end each tag with a suffix, as in `<tool_call:opensource>`."""
_GLM_SPACE = r"(?:\s|\\n){0,16}"
"""GLM sometimes writes the line breaks between its tags as escapes."""
_MINIMAX = r"\]<\]minimax\[>\["
_ELEMENT = r"""(?P<key>[^\s<>/"][^<>\n"]{0,95})"""
_MUSE_HEADER = rf"(?!(?:self|user)<){NAME}<\|message\|>"


def _invoke_in(namespace: str, name: str, padding: Padding, *, tag: str = "") -> Dialect:
    """A dialect of `invoke` and `parameter` tags whose names begin with a namespace."""
    return Dialect(
        name,
        signature=rf"</?{namespace}{_WORD}",
        tag=rf"</?{namespace}{_REST}" + (tag and f"|{tag}"),
        opener=rf"<{namespace}invoke{_ATTRIBUTE}",
        body=TagSyntax(
            closer=rf"</{namespace}invoke>",
            key=rf"<{namespace}{_PARAMETER}",
            key_closer=rf"</{namespace}parameter>",
            breaks=rf"</{namespace}{_WRAPPER}>",
            padding=padding,
        ),
    )


DSML = Dialect(
    "dsml",
    signature=rf"< ?/?(?: ?{_BARS}\n?(?:DSML|dsml)| ?DSML ?[|｜‖]|dsml:{_WORD})|[|｜‖]{{1,2}}DSML["
    rf"|｜‖]{{1,2}} ?{_WORD}",
    tag=rf"(?:< ?)?/?{_MARK}/?{_REST}",
    opener=rf"<{_MARK}invoke{_ATTRIBUTE}",
    body=TagSyntax(
        closer=rf"< ?/{_MARK}invoke\s{{0,4}}>",
        key=rf"<{_MARK}{_PARAMETER}",
        key_closer=rf"< ?/{_MARK}parameter\s{{0,4}}>",
        breaks=rf"< ?/{_MARK}(?:inv|tool|func|call)\w{{0,16}}>",
        or_json=True,
    ),
)
INVOKE = Dialect(
    "invoke",  # Several families write it, each in a wrapper of its own.
    signature=rf"</?(?:{_WRAPPER}|{_VENDOR_WRAPPER})>"
    rf'|< ?invoke name="{NAME}">{SPACE}(?:\{{|< ?parameter name=|</ ?(?:{_MARK})?invoke>)'
    rf'|< ?parameter name="{NAME}" string="[tf]|</ ?parameter>{SPACE}</ ?invoke>',
    tag=rf"</? ?(?:{_WRAPPER}|{_VENDOR_WRAPPER}|inv(?:oke)?\b|param(?:eter)?\b){_REST}",
    opener=rf"< ?invoke{_ATTRIBUTE}",
    body=TagSyntax(
        closer=rf"</ ?(?:{_MARK})?invoke>",
        key=rf"< ?(?:{_MARK})?{_PARAMETER}",
        key_closer=rf"</ ?(?:{_MARK})?parameter>",
        breaks=rf"</(?:{_MARK})?(?:{_WRAPPER}|{_VENDOR_WRAPPER})>",
    ),
)
_MUSE = _invoke_in("atem:", "muse", Padding.NONE, tag=RECIPIENT_IN_BLOCK + _MUSE_HEADER)
_QWEN3_CODER = Dialect(
    "qwen3_coder",  # Qwen 4, Granite and Step 3.5 too.
    signature=rf"<(?:function|parameter)={NAME}>|</parameter>{SPACE}</function>"
    r"|</?(?:zyphra_|seed:)tool_call>",
    tag=rf"<(?:function|parameter)={NAME}>|</function>|</?(?:zyphra_|seed:)tool_call>",
    opener=rf"<function=(?P<name>{NAME})>",
    body=TagSyntax(
        closer="</function>",
        key=rf"<parameter={_KEY}>",
        key_closer="</parameter>",
        breaks="</(?:zyphra_|seed:)?tool_call>",
        padding=Padding.LINE,
    ),
)
_GLM_CALL = rf"{SPACE}(?P<name>{NAME}){_GLM_SPACE}(?=<arg_key>|</(?:iquest_)?tool_call>)"
_GLM = Dialect(
    "glm",
    signature=r"</?(?:arg_(?:key|value)|iquest_tool_call)>",
    tag=r"</?(?:arg_(?:key|value)|iquest_tool_call)>",
    opener=f"<tool_call>{_GLM_CALL}",
    body=TagSyntax(
        closer="</(?:iquest_)?tool_call>",
        key=rf"<arg_key>{_KEY}</arg_key>{_GLM_SPACE}<arg_value>",
        key_closer=rf"</arg_value>{_GLM_SPACE}",
        may_quote=True,
    ),
)
TAG_DIALECTS = (
    DSML,
    INVOKE.variant("minimax_m2", header="<minimax:tool_call>", padding=Padding.LINE),
    INVOKE.variant("ernie", header="<ernie:tool_call>", padding=Padding.LINE),
    INVOKE.variant("dots", header="<dots_function_call>", padding=Padding.ANY),
    # Decoding can drop DSML's marker. Only DSML says of each argument whether it is a string.
    INVOKE.variant(
        "dsml_stripped",
        opener=rf"{INVOKE.opener}(?!{SPACE}< ?parameter\s{{1,4}}name=[^<>\s]{{1,64}}\s{{0,4}}>)",
        or_json=True,
    ),
    INVOKE.variant("claude", header="<function_calls>"),
    INVOKE,
    _invoke_in("｜GCML｜", "gcml", Padding.NONE),  # GigaChat 3.5 and 4.
    _invoke_in("steptml:", "step3", Padding.ANY, tag="<｜tool_call_begin｜>function<｜tool_sep｜>"),
    # Muse shows the same tags to the user. Only a message to a tool is a call.
    replace(
        _MUSE,
        signature=f"{_MUSE.signature}|{RECIPIENT}{_MUSE_HEADER}",
        header=RECIPIENT_IN_BLOCK + _MUSE_HEADER,
    ),
    Dialect(
        "minimax_m3",
        signature=_MINIMAX,
        tag=rf"{_MINIMAX}(?:</?(?!tool_call>)[\w.-]{{1,96}}>)?",
        opener=rf"{_MINIMAX}<invoke{_ATTRIBUTE}",
        body=TagSyntax(
            closer=rf"{_MINIMAX}</invoke>",
            key=rf"{_MINIMAX}<{_ELEMENT}>",
            key_closer=rf"{_MINIMAX}</{_ELEMENT}>",
            breaks=rf"{_MINIMAX}</tool_call>",
        ),
        notation=Notation.ELEMENTS,
    ),
    _QWEN3_CODER.variant("zyphra", header="<zyphra_tool_call>"),
    _QWEN3_CODER.variant("seed", header="<seed:tool_call>"),
    # MiMo gives a value no line of its own, and GLM-4.7 gives the name none.
    _QWEN3_CODER.variant(
        "mimo",
        opener=rf"{_QWEN3_CODER.opener}(?!{SPACE}<parameter=[^<>\n]{{1,96}}>\n)",
        padding=Padding.UNSURE,
        xml=True,
    ),
    _QWEN3_CODER,
    _GLM.variant("glm47", opener=rf"<tool_call>(?P<name>{NAME})(?=<arg_key>|</tool_call>)"),
    _GLM.variant("iquest", opener=f"<iquest_tool_call>{_GLM_CALL}"),
    _GLM,
    Dialect(
        "hunyuan",
        signature=rf"<tool_sep{_VERSION}?>|</?(?:tool_calls?|arg_key|arg_value){_VERSION}>",
        tag=rf"<tool_sep{_VERSION}?>|</?(?:tool_calls?|arg_key|arg_value){_VERSION}>",
        opener=rf"<tool_call{_VERSION}?>{SPACE}(?P<name>{NAME}){SPACE}"
        rf"(?:<tool_sep{_VERSION}?>|(?=<(?:arg_key|/tool_call){_VERSION}>))",
        body=TagSyntax(
            closer=rf"</tool_call{_VERSION}?>",
            key=rf"<arg_key{_VERSION}?>{_KEY}</arg_key{_VERSION}?>{SPACE}<arg_value{_VERSION}?>",
            key_closer=rf"</arg_value{_VERSION}?>",
            breaks=rf"</tool_calls{_VERSION}?>",
        ),
    ),
    Dialect(
        "xing",
        signature=rf"</param_value>{SPACE}</tool_call>",
        tag=r"</?param_(?:key|value)>",
        opener=rf"<tool_call>{SPACE}(?P<name>{NAME}){SPACE}(?=<param_key>|\{{)",
        body=TagSyntax(
            closer="</tool_call>",
            key=rf"<param_key>{_KEY}</param_key>{SPACE}<param_value>",
            key_closer="</param_value>",
            or_json=True,
            padding=Padding.ANY,
        ),
    ),
    Dialect(
        "k2_horizon",
        signature=r"</?ifm\|(?:tool_call|arg_)",
        tag=r"</?ifm\|(?:tool_calls?|arg_(?:key|type|value))>",
        opener=rf"<ifm\|tool_call>{SPACE}(?P<name>{NAME}){SPACE}(?=</?ifm\|)",
        body=TagSyntax(
            closer=r"</ifm\|tool_call>",
            key=rf"<ifm\|arg_key>{_KEY}</ifm\|arg_key>{SPACE}"
            rf"(?:<ifm\|arg_type>(?P<type>[^<>\n]{{1,64}})</ifm\|arg_type>{SPACE})?<ifm\|arg_value>",
            key_closer=r"</ifm\|arg_value>",
            breaks=r"</ifm\|tool_calls>",
        ),
    ),
    Dialect(
        "kimi_k3",
        signature=r"<\|(?:open|close)\|>(?:tools|call|argument)",
        tag=r"<\|(?:open|close)\|>(?:tools|call|argument)|<\|sep\|>",
        opener=r'<\|open\|>call tool="(?P<name>[^"<>\n]{1,96})"(?: index="\d{1,6}")?<\|sep\|>',
        body=TagSyntax(
            closer=r"<\|close\|>call<\|sep\|>",
            key=r'<\|open\|>argument key="(?P<key>[^"<>&\n]{1,96})" '
            r'type="(?P<type>\w{1,16})"<\|sep\|>',
            key_closer=r"<\|close\|>argument<\|sep\|>",
            breaks=r"<\|close\|>tools<\|sep\|>",
        ),
    ),
    Dialect(
        "minicpm5",  # Ordinary XML has these tags too, but it is laid out or has more attributes.
        signature=rf'<function name="{NAME}"><param name="{NAME}">'
        rf"""|<function name=["'](?P<tool>{NAME})["']>{SPACE}<(?:param[ >]|/function>)""",
        tag=NEVER,
        opener=rf"<function{_ATTRIBUTE}",
        body=TagSyntax(
            closer="</function>",
            key=r"""<param\s{1,4}name=["'](?P<key>[^"'<>&\n]{1,96})["']>""",
            key_closer="</param>",
            padding=Padding.ANY,
            xml=True,
        ),
    ),
    Dialect(
        "beam",  # Its header has the signature of gpt-oss.
        signature=r"</?rfl:parameter",
        tag=rf"</?rfl:{_REST}",
        opener=rf"{RECIPIENT_IN_BLOCK}(?P<name>{NAME})"
        r"<\|channel\|>analysis <\|constrain\|>xml<\|message\|>",
        body=TagSyntax(
            closer=r"<\|(?:end|call)\|>",
            key=r'<rfl:parameter name="(?P<key>[^"<>\n]{1,96})">',
            key_closer="</rfl:parameter>",
            padding=Padding.LINE,
        ),
    ),
)
