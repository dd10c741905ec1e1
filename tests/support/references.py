"""The parts of the manual that come from the code. `python -m support.references` writes them."""

import enum
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, ByteSize

from sglang_watchdog.common.durations import format_duration, parse_duration
from sglang_watchdog.relay.turn.machine import DONE, READING, TRANSITIONS
from sglang_watchdog.service.config.model import Config, EngineConfig
from sglang_watchdog.service.config.sources import sections_in

from .product import Product
from .shared import ROOT
from .waiting import free_port

MARK = "<!-- What follows is written by tests/support/references.py. -->\n"


def _default(field):
    value = field.get_default(call_default_factory=True)
    if field.is_required():
        return "required"
    if value in (None, (), {}):
        return ""
    if isinstance(value, ByteSize):
        value = value.human_readable().replace(".0", "")
    elif any(getattr(each, "func", None) is parse_duration for each in field.metadata):
        value = format_duration(value)
    elif isinstance(value, dict):
        value = ", ".join(f"{key}: {each}" for key, each in value.items())
    elif type(value) is tuple:
        value = ", ".join(value)
    elif isinstance(value, bool | enum.Enum):
        value = str(value).lower()
    return f"`{value}`"


def _keys(model: type[BaseModel], prefix=""):
    for name, field in model.model_fields.items():
        inner = next(sections_in(field.annotation), None)
        if field.description or not inner:
            assert field.description, f"{prefix}{name} has no description"
            yield f"| `{prefix}{name}` | {'' if inner else _default(field)} | {field.description} |"
        if inner and inner is not EngineConfig:
            yield from _keys(
                inner, f"{prefix}{name}{'[]' if 'tuple' in str(field.annotation) else ''}."
            )


def settings():
    head = "\n| Key | Default | Meaning |\n|---|---|---|\n"
    sections = (("Keys of an engine", EngineConfig), ("Other keys", Config))
    return "".join(
        f"\n## {title}\n{head}" + "\n".join(_keys(model)) + "\n" for title, model in sections
    )


def metrics():
    nowhere = f"http://127.0.0.1:{free_port()}"
    with Product(nowhere, "--webhook", nowhere) as product:
        families = list(text_string_to_metric_families(product.request("GET", "/metrics").text))
    rows = ["", "| Metric | Type | Labels | Meaning |", "|---|---|---|---|"]
    for family in sorted(families, key=lambda family: family.name):
        name = re.sub("^sglang_watchdog_", "", family.name) + "_total" * (family.type == "counter")
        labels = sorted({label for sample in family.samples for label in sample.labels} - {"le"})
        rows.append(f"| `{name}` | {family.type} | {', '.join(labels)} | {family.documentation} |")
    return "\n".join(rows) + "\n"


def turn_diagram():
    arrows = {}
    for (phase, event), transition in TRANSITIONS.items():
        for to in transition.leads_to:
            if to is not phase:
                arrows.setdefault((phase, to), []).append(event.__name__)
    lines = [f"{phase} --> {to}: {', '.join(events)}" for (phase, to), events in arrows.items()]
    lines = ["stateDiagram-v2", f"[*] --> {READING}", *lines, f"{DONE} --> [*]"]
    return "\n```mermaid\n" + "\n    ".join(lines) + "\n```\n"


PAGES: dict[Path, object] = {
    ROOT / "docs/architecture.md": turn_diagram,
    ROOT / "docs/configuration.md": settings,
    ROOT / "docs/metrics.md": metrics,
}

RUNBOOK, SERVED_RUNBOOK = (
    ROOT / "docs/runbook.md",
    ROOT / "watchdog/service/admin/static/runbook.md",
)

if __name__ == "__main__":
    SERVED_RUNBOOK.write_bytes(RUNBOOK.read_bytes())
    for path, table in PAGES.items():
        path.write_text(path.read_text().partition(MARK)[0] + MARK + table())
