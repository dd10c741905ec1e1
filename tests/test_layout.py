"""Rules for the source's layout that the import-linter contracts in pyproject.toml do not cover."""

import ast
import graphlib
from collections import defaultdict

import grimp
import pytest

from support.shared import ROOT


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under `if TYPE_CHECKING:` count too."""
    graph = grimp.build_graph(
        "sglang_watchdog", exclude_type_checking_imports=False, cache_dir=None
    )
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert any(imports.values())
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_no_class_name_is_used_twice():
    """Private and nested classes count too."""
    files = defaultdict(list)
    for path in sorted(ROOT.glob("watchdog/**/*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(path.relative_to(ROOT)))
    assert files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
