"""What a release's manual shows keeps working, and what was stored with it opens whole.

Each folder of tests/data/releases is one release, as tests/support/releases.py recorded it. If a
test here fails, mend the product and leave the record as it is.
"""

import json
import shutil
from types import SimpleNamespace

import pytest

from sglang_watchdog import api
from support.product import cli
from support.releases import RELEASES, bisect, lost, observe


@pytest.fixture(scope="module", params=sorted(path.name for path in RELEASES.iterdir()))
def release(request):
    """What the release `documented` and `stored`, beside what the product `offers` and `reads`."""
    folder = RELEASES / request.param
    documented = json.loads((folder / "documented.json").read_bytes())
    stored = json.loads((folder / "stored.json").read_bytes())
    offers, reads = observe(folder / "state", stored["recorded_at"])
    return SimpleNamespace(documented=documented, stored=stored, offers=offers, reads=reads)


@pytest.mark.parametrize("part", ["commands", "settings", "metrics", "labels", "status", "routes"])
def test_what_the_manual_of_a_release_shows_is_still_offered(release, part):
    assert release.documented[part]
    assert lost(release.documented[part], release.offers[part]) == []


def test_the_python_functions_give_judgements():
    text = "Done.</think>"
    response = {"choices": [{"index": 0, "message": {"content": text}, "finish_reason": "stop"}]}
    for judgement in (api.inspect_text(text), api.inspect_response(response)):
        assert isinstance(judgement, api.Judgement) and judgement.verdict == "leak"
        finding = judgement.findings[0]
        assert isinstance(finding, api.Finding) and finding.cause == "thinking_in_content"
        assert finding.excerpt and finding.advice and finding.doubtful
    with pytest.raises(ValueError):
        api.inspect_response("")


@pytest.mark.parametrize("part", ["commands", "incidents", "captures"])
def test_what_a_release_stored_reads_the_same(release, part):
    assert release.stored[part]
    assert lost(release.stored[part], release.reads[part]) == []


def test_reports_still_quote_the_evidence_the_flags_and_the_prompts(release):
    for command, quotes in release.stored["reports"].items():
        report = release.reads["reports"].get(command, "").replace("\\", "")
        assert quotes and [quote for quote in quotes if quote not in report] == [], command


def test_the_restart_history_and_the_pause_hold(release):
    then = release.stored["recovery"]
    assert then["paused"] and then["restarts_in_window"]
    assert lost(then, release.reads["recovery"]) == []
    assert release.reads["last_restart"] == pytest.approx(release.stored["last_restart"], abs=2)


def test_the_page_that_was_waiting_is_delivered_once(release):
    assert len(release.reads["pages"]) == len(release.stored["pages"]) > 0
    assert lost(release.stored["pages"], release.reads["pages"]) == []


@pytest.mark.parametrize("saved", sorted(RELEASES.glob("*/bisect")), ids=lambda p: p.parent.name)
def test_an_interrupted_search_is_resumed(saved, tmp_path):
    done = cli(*bisect(shutil.copytree(saved, tmp_path / "search"), "--plan"))
    assert "Resuming an interrupted search, after launch 2." in done.stdout, done.stderr
