"""Writes a Messages or Responses request as the chat request that gives the same prompt.

Only a chat request can be continued with `continue_final_message`, or tokenized for an audit. A
request with a part that is not known here raises `Unreadable`.
"""

import json
from typing import Any

from .decoding import Json, Unreadable

_SAME_NAME = (
    "model", "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty",
    "repetition_penalty", "stop", "parallel_tool_calls", "chat_template_kwargs", "cache_salt",
    "extra_key", "priority", "user", "routed_dp_rank", "data_parallel_rank",
)  # fmt: skip
_DEVELOPER_HEADING = "Developer instructions:\n"
"""SGLang makes a system message of a developer's, and puts this before it."""
RESPONSES_HEADROOM = 2
"""SGLang takes this many tokens off the limit of a Responses request."""
_NEEDS_THE_ENGINES_STATE = ("previous_response_id", "conversation", "background", "session_id")


def _unsupported() -> Unreadable:
    return Unreadable("the request has a part that a chat request cannot carry")


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _chat(request: Json, **fields: object) -> Json:
    same = {name: request.get(name) for name in _SAME_NAME}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return _present(same) | _present(fields) | stream


def _tool(tool: Json, schema: object) -> Json:
    function = {name: tool.get(name) for name in ("name", "description", "strict")}
    return {"type": "function", "function": _present(function | {"parameters": schema})}


def _call(identifier: str, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def _named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _json_format(given: Json | None) -> Json | None:
    match given:
        case {"type": "json_schema", "schema": schema}:
            return {"type": "json_schema", "json_schema": {"name": "response", "schema": schema}}
        case {"type": "json_object"}:
            return given
    return None


def _image(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def _part(part: object) -> Json:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return _image(url)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return _image(url)
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return _image(f"data:{kind};base64,{data}")
    raise _unsupported()


def _content(parts: list[Any]) -> str | list[Json]:
    converted = [_part(part) for part in parts]
    match converted:
        case [{"text": str(text)}]:
            return text
    return converted or ""


def from_messages(request: Json) -> Json:
    system = request.get("system") or ""
    if not isinstance(system, str):
        system = "\n".join(block["text"] for block in system if block["text"])
    messages = [{"role": "system", "content": system}] if system.strip() else []
    for message in request["messages"]:
        messages += _from_message(message)
    tools = request.get("tools") or []
    if any("input_schema" not in tool or tool.get("defer_loading") for tool in tools):
        raise _unsupported()
    choice, output = request.get("tool_choice") or {}, request.get("output_config") or {}
    choices = {"any": "required", "tool": _named_tool(choice.get("name", "")), "none": "none"}
    thinks = request["thinking"]["type"] != "disabled" if request.get("thinking") else None
    switches = {"thinking": thinks, "enable_thinking": thinks}  # Templates differ in the name.
    return _chat(
        request,
        messages=messages,
        max_tokens=request["max_tokens"],
        stop=request.get("stop_sequences"),
        tools=[_tool({"description": ""} | tool, tool["input_schema"]) for tool in tools] or None,
        tool_choice=choices.get(choice.get("type", ""), "auto") if tools else None,
        parallel_tool_calls=False if choice.get("disable_parallel_tool_use") else None,
        chat_template_kwargs=_present(switches) or None,
        reasoning_effort="max" if output.get("effort") == "xhigh" else output.get("effort"),
        response_format=_json_format(output.get("format")),
    )


def _from_message(message: Json) -> list[Json]:
    role, blocks = message["role"], message["content"]
    if role not in ("user", "assistant"):
        raise _unsupported()
    if isinstance(blocks, str):
        return [{"role": role, "content": blocks}]
    return _from_user(blocks) if role == "user" else [_from_assistant(blocks)]


def _from_user(blocks: list[Json]) -> list[Json]:
    """Each tool result is a message of its own, in its place among the user's other blocks."""
    messages: list[Json] = []
    for block in blocks:
        if block["type"] == "tool_result":
            result = block.get("content") or ""
            content = result if isinstance(result, str) else _content(result)
            call_id = block["tool_use_id"]
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        elif messages and messages[-1]["role"] == "user":
            messages[-1]["content"].append(block)
        else:
            messages.append({"role": "user", "content": [block]})
    return [m | {"content": _content(m["content"])} if m["role"] == "user" else m for m in messages]


def _from_assistant(blocks: list[Json]) -> Json:
    thoughts = [block["thinking"] for block in blocks if block["type"] == "thinking"]
    calls = [
        _call(block["id"], block["name"], json.dumps(block.get("input") or {}))
        for block in blocks
        if block["type"] == "tool_use"
    ]
    said = [block for block in blocks if block["type"] not in ("thinking", "tool_use")]
    more = {"reasoning_content": "\n".join(thoughts) or None, "tool_calls": calls or None}
    return {"role": "assistant", "content": _content(said)} | _present(more)


def from_responses(request: Json) -> Json:
    tools, items = request.get("tools") or [], request["input"]
    if (
        any(map(request.get, _NEEDS_THE_ENGINES_STATE))
        or any(tool["type"] != "function" for tool in tools)
        or "message.output_text.logprobs" in (request.get("include") or ())
    ):
        raise _unsupported()
    instructions = request.get("instructions")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _add_item(messages, item)
    choice, limit = request.get("tool_choice") or "auto", request.get("max_output_tokens")
    return _chat(
        request,
        messages=messages,
        max_tokens=limit and max(limit - RESPONSES_HEADROOM, 1),
        tools=[_tool(tool, tool.get("parameters")) for tool in tools] or None,
        tool_choice=(choice if isinstance(choice, str) else _named_tool(choice["name"]))
        if tools
        else None,
        reasoning_effort=(request.get("reasoning") or {}).get("effort"),
        response_format=_json_format((request.get("text") or {}).get("format")),
    )


def _add_item(messages: list[Json], item: Json) -> None:
    """A turn of the assistant is several items, and one chat message for each of its phases."""
    message = _from_item(item) | _present({"phase": item.get("phase")})
    last = messages[-1] if messages else {}
    only_thought = last.keys() == {"role", "reasoning_content"}
    same_phase = only_thought or last.get("phase") == message.get("phase")
    if not (message["role"] == last.get("role") == "assistant" and same_phase):
        messages.append(message)
        return
    for name, separator in ("content", "\n\n"), ("reasoning_content", "\n"):
        if name in message:
            last[name] = separator.join(filter(None, (last.get(name), message[name])))
    if "phase" in message:
        last["phase"] = message["phase"]
    if calls := message.get("tool_calls"):
        last["tool_calls"] = last.get("tool_calls", []) + calls


def with_one_system_message(messages: list[Json]) -> list[Json]:
    """The messages as the Responses route gives them to a template that wants system text first."""
    texts = []
    for content in (message["content"] for message in messages if message["role"] == "system"):
        texts += [content] if isinstance(content, str) else [part["text"] for part in content]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others


def _from_item(item: Json) -> Json:
    match item.get("type") or "message":
        case "message":
            content = item["content"]
            content = content if isinstance(content, str) else _content(content)
            if item["role"] != "developer":
                return {"role": item["role"], "content": content}
            if isinstance(content, str):
                return {"role": "system", "content": _DEVELOPER_HEADING + content}
            content[0]["text"] = _DEVELOPER_HEADING + content[0]["text"]
            return {"role": "system", "content": content}
        case "function_call":
            call = _call(item["call_id"], item["name"], item["arguments"] or "{}")
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            output = item["output"]
            text = output if isinstance(output, str) else "".join(p["text"] for p in output)
            return {"role": "tool", "tool_call_id": item["call_id"], "content": text}
        case "reasoning" if parts := item.get("summary") or item.get("content"):
            thought = "\n".join(part["text"] for part in parts)
            return {"role": "assistant", "reasoning_content": thought}
    raise _unsupported()
