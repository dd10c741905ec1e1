"""The manual stays true to the code."""

import doctest
import re

import pytest

from sglang_watchdog.checks.health.assessment import HealthReason
from sglang_watchdog.inspection.judge.judgement import Skip
from sglang_watchdog.inspection.verdicts import Cause
from sglang_watchdog.relay.continuation.obstacles import Obstacle
from sglang_watchdog.relay.metrics import SkipReason
from support.references import MARK, PAGES
from support.shared import ROOT

MANUAL = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_reference_is_up_to_date(path):
    assert path.read_text().partition(MARK)[2] == PAGES[path](), (
        "run `python -m support.references` in tests/"
    )


@pytest.mark.parametrize("codes", [Obstacle, Cause, HealthReason, Skip, SkipReason])
def test_every_code_is_explained(codes):
    text = "".join(page.read_text() for page in MANUAL)
    assert [code for code in codes if f"`{code}`" not in text] == []


def test_every_link_leads_somewhere():
    for page in MANUAL:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_python_examples_give_the_output_that_they_show():
    """Each `pycon` block is a doctest. The blocks of one page share their variables."""
    examples = 0
    for page in MANUAL:
        blocks = re.findall(r"^```pycon\n(.*?)^```", page.read_text(), re.M | re.S)
        session = doctest.DocTestParser().get_doctest("\n".join(blocks), {}, page.name, None, 0)
        report = []
        failed, attempted = doctest.DocTestRunner(verbose=False).run(session, out=report.append)
        assert not failed, "".join(report)
        examples += attempted
    assert examples
