"""Renders chat requests with DeepSeek's encoders, as SGLang does. Run by the engine's interpreter.

It reads a request from each line, and writes its prompt, token ids and first parser state. The
tokenizer is the test model's, with DeepSeek's special tokens added. SGLang's two modules are loaded
by path, since importing its package takes half a minute.
"""

import importlib.util
import json
import runpy
import sys
from pathlib import Path

from tokenizers import Tokenizer

SPEC, TOKENIZER = sys.argv[1:]
SRT = Path(importlib.util.find_spec("sglang").origin).parent / "srt"
SPECIAL = (
    "<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜> <｜User｜> <｜Assistant｜> <｜System｜> <think> "
    "</think> ｜DSML｜ <｜latest_reminder｜> <｜deepseek_image｜>"
)
tokenizer = Tokenizer.from_file(TOKENIZER)
tokenizer.add_special_tokens(SPECIAL.split())
if SPEC == "dsv32":
    encode_v32 = runpy.run_path(SRT / "entrypoints/openai/encoding_dsv32.py")["encode_messages"]
else:
    module = runpy.run_path(SRT / "parser/deepseek_recipe_renderer.py")
    recipe = module["DeepSeekRecipe"](SPEC, tokenizer)


def render(request):
    # SGLang's request model has no `reasoning` in a message.
    messages = [{k: v for k, v in m.items() if k != "reasoning"} for m in request["messages"]]
    thinking, tools = request["chat_template_kwargs"]["thinking"], request.get("tools")
    continues, begun = request.get("continue_final_message", False), None
    if messages[-1]["role"] == "assistant":
        if continues:
            begun = messages[-1]
        else:
            messages[-1] = {"role": "user", "content": messages[-1]["content"]}
    if SPEC != "dsv32":
        body = {"messages": messages, "thinking": thinking, "continue_final_message": continues}
        stage = recipe.parse_start(thinking=thinking, continued=begun)
        body |= {name: request[name] for name in ("tools", "response_format") if name in request}
        return request.get("input_ids") or recipe.encode(body), str(stage)
    messages = messages[:-1] if begun else messages
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    if tools:
        messages[0]["tools"] = tools
    prompt = encode_v32(messages, thinking_mode="thinking" if thinking else "chat")
    return tokenizer.encode(prompt).ids + tokenizer.encode(
        begun["content"] if begun else ""
    ).ids, ""


for line in sys.stdin:
    try:
        ids, stage = render(json.loads(line))
    except ValueError as error:
        print(json.dumps({"error": str(error)}), flush=True)
        continue
    prompt = tokenizer.decode(ids, skip_special_tokens=False)
    print(json.dumps({"prompt": prompt, "ids": ids, "stage": stage}), flush=True)
