import json

import pytest

from sglang_watchdog.wire.conversation import conversation_key

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Begin."}
MARKED = USER | {"content": [{"type": "text", "text": "Begin.", "cache_control": {}}]}


def key(client_key=b"", **request):
    return conversation_key(json.dumps({"messages": [SYSTEM, USER]} | request).encode(), client_key)


def test_later_turns_cache_marks_and_the_format_do_not_change_it():
    assert key() == key(messages=[SYSTEM, MARKED, {"role": "assistant", "content": "Done."}, USER])
    assert key() == key(system="Be brief.", messages=[USER])
    assert key() == key(instructions="Be brief.", messages=None, input="Begin.")


@pytest.mark.parametrize(
    "other", [{"client_key": b"k"}, {"cache_salt": "a"}, {"extra_key": "a"}, {"messages": [USER]}]
)
def test_another_tenant_or_system_prompt_is_another_conversation(other):
    assert key(**other) not in (key(), None)
