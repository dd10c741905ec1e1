"""A comparison that cannot run says why."""

import resource

import pytest

from sglang_watchdog.common.errors import Unavailable
from sglang_watchdog.service.admin import compare_subprocess
from sglang_watchdog.service.admin.compare_subprocess import Comparer


def test_a_lack_of_descriptors_is_named(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(Unavailable, match="could not start: Too many open files"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            Comparer(tmp_path).ask(None, "all")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_time_limit_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(compare_subprocess, "TIME_LIMIT", 0)
    with pytest.raises(Unavailable, match="took more than 0 s; try `sglang-watchdog compare`"):
        Comparer(tmp_path).ask(None, "all")
