"""Writes one valid call in each dialect that some parser reads.

`WRITERS[dialect](name, arguments)` gives the text. A value that is not a string is written as JSON
where the dialect has no notation of its own for it.
"""

import json

from sglang_watchdog.inspection.markup.engine_parsers import TOOL_PARSERS

MINIMAX = "]<]minimax[>["
_JSON_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def _each(template, arguments):
    return "".join(
        template.format(
            key=key,
            value=value if isinstance(value, str) else json.dumps(value),
            string=json.dumps(isinstance(value, str)),
            type=_JSON_TYPES.get(type(value), "number"),
        )
        for key, value in arguments.items()
    )


def _call(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments})


def _invoke(namespace, name, arguments, attribute=""):
    tag = f'<{namespace}parameter name="{{key}}"{attribute}>{{value}}</{namespace}parameter>\n'
    return f'<{namespace}invoke name="{name}">\n{_each(tag, arguments)}</{namespace}invoke>'


def _marked(mark):
    return lambda n, a: (
        f"<{mark}tool_calls>\n"
        + _invoke(mark, n, a, ' string="{string}"')
        + f"\n</{mark}tool_calls>"
    )


def _wrapped_invoke(wrapper):
    return lambda n, a: f"<{wrapper}>\n{_invoke('', n, a)}\n</{wrapper}>"


def _function(wrapper, around):
    parameter = f"<parameter={{key}}>{around}{{value}}{around}</parameter>\n"
    return lambda n, a: (
        f"<{wrapper}>\n<function={n}>\n{_each(parameter, a)}</function>\n</{wrapper}>"
    )


def _on_one_line(wrapper):
    pair = "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
    return lambda n, a: f"<{wrapper}>{n}{_each(pair, a)}</{wrapper}>"


def _pairs(prefix, arguments):
    tags = f"<{prefix}_key>{{key}}</{prefix}_key>\n<{prefix}_value>{{value}}</{prefix}_value>\n"
    return _each(tags, arguments)


def _elements(value):
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else json.dumps(value)
    pairs = value.items() if isinstance(value, dict) else [("item", item) for item in value]
    return "".join(f"{MINIMAX}<{key}>{_elements(each)}{MINIMAX}</{key}>" for key, each in pairs)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _python(name, arguments):
    return f"[{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]"


WRITERS = {
    "dsml": _marked("｜DSML｜"),
    "gcml": _marked("｜GCML｜"),
    "dsml_stripped": _marked(""),
    "invoke": lambda n, a: _invoke("", n, a),
    "minimax_m2": _wrapped_invoke("minimax:tool_call"),
    "ernie": _wrapped_invoke("ernie:tool_call"),
    "dots": _wrapped_invoke("dots_function_call"),
    "dots_json": lambda n, a: f"<dots_function_call>{_call(n, a)}</dots_function_call>",
    "step3": lambda n, a: (
        "<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜>"
        f"{_invoke('steptml:', n, a)}<｜tool_call_end｜><｜tool_calls_end｜>"
    ),
    "muse": lambda n, a: (
        f"<|start|>assistant to={n}<|message|><atem:function_calls>\n"
        f"{_invoke('atem:', n, a)}\n</atem:function_calls>"
    ),
    "minimax_m3": lambda n, a: (
        f'{MINIMAX}<tool_call>\n{MINIMAX}<invoke name="{n}">{_elements(a)}'
        f"{MINIMAX}</invoke>\n{MINIMAX}</tool_call>"
    ),
    "qwen3_coder": _function("tool_call", "\n"),
    "mimo": _function("tool_call", ""),
    "zyphra": _function("zyphra_tool_call", "\n"),
    "glm": lambda n, a: f"<tool_call>{n}\n{_pairs('arg', a)}</tool_call>",
    "glm47": _on_one_line("tool_call"),
    "iquest": _on_one_line("iquest_tool_call"),
    "hunyuan": lambda n, a: (
        f"<tool_calls>\n<tool_call>{n}<tool_sep>\n{_pairs('arg', a)}</tool_call>\n</tool_calls>"
    ),
    "xing": lambda n, a: f"<tool_call>{n}\n{_pairs('param', a)}</tool_call>",
    "k2_horizon": lambda n, a: (
        f"<ifm|tool_calls>\n<ifm|tool_call>{n}\n{_pairs('ifm|arg', a)}"
        "</ifm|tool_call>\n</ifm|tool_calls>"
    ),
    "k2_horizon_json": lambda n, a: (
        f"<ifm|tool_calls>\n<ifm|tool_call>{_call(n, a)}</ifm|tool_call>\n</ifm|tool_calls>"
    ),
    "kimi_k3": lambda n, a: (
        f'<|open|>tools<|sep|><|open|>call tool="{n}" index="1"<|sep|>'
        + _each(
            '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>', a
        )
        + "<|close|>call<|sep|><|close|>tools<|sep|>"
    ),
    "minicpm5": lambda n, a: (
        f'<function name="{n}">'
        + _each('<param name="{key}"><![CDATA[{value}]]></param>', a)
        + "</function>"
    ),
    "beam": lambda n, a: (
        f"<|start|>assistant to={n}<|channel|>analysis <|constrain|>xml<|message|>"
        + _each('<rfl:parameter name="{key}">\n{value}\n</rfl:parameter>', a)
        + "<|call|>"
    ),
    "deepseek_v3": lambda n, a: (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{n}\n"
        f"```json\n{json.dumps(a)}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek_v31": lambda n, a: (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{n}<｜tool▁sep｜>{json.dumps(a)}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "hermes": lambda n, a: f"<tool_call>\n{_call(n, a)}\n</tool_call>",
    "kimi": lambda n, a: (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.{n}:0"
        f"<|tool_call_argument_begin|>{json.dumps(a)}<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "mistral": lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{json.dumps(a)}",
    "llama3": lambda n, a: "<|python_tag|>" + _call(n, a, "parameters"),
    "gpt_oss": lambda n, a: (
        f"<|start|>assistant<|channel|>commentary to=functions.{n}<|constrain|>json"
        f"<|message|>{json.dumps(a)}<|call|>"
    ),
    "gemma4": lambda n, a: f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>",
    "lfm2": lambda n, a: f"<|tool_call_start|>{_python(n, a)}<|tool_call_end|>",
    "llama4": lambda n, a: f"<|python_start|>{_python(n, a)}<|python_end|>",
    "lfm2_json": lambda n, a: f"<|tool_call_start|>[{_call(n, a)}]<|tool_call_end|>",
    "cohere": lambda n, a: (
        "<|START_ACTION|>"
        + json.dumps([{"tool_call_id": "0", "tool_name": n, "parameters": a}])
        + "<|END_ACTION|>"
    ),
    "apertus": lambda n, a: f"<|tools_prefix|>{json.dumps([{n: a}])}<|tools_suffix|>",
    "internlm": lambda n, a: (
        f"<|action_start|> <|plugin|>\n{_call(n, a, 'parameters')}<|action_end|>"
    ),
    "gigachat3": lambda n, a: f"<|message_sep|>\n\nfunction call<|role_sep|>\n{_call(n, a)}",
    "inkling": lambda n, a: (
        f"<|message_model|>{n}<|content_invoke_tool_json|>{_call(n, a, 'args')}<|end_message|>"
    ),
    "pythonic": _python,
    "json": _call,
}
BARE = ("json", "pythonic")
"""These are markup only where they begin the text."""


def parser_for(dialect):
    return next(name for name, parser in TOOL_PARSERS.items() if dialect in parser.dialects)
