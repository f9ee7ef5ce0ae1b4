"""What the comparisons load into another installation's Python."""

import ast
from pathlib import Path

import pytest

from benchmarks import side
from cpu_backend.plugin import benchmark


@pytest.mark.parametrize("module", [side, benchmark])
def test_it_imports_only_what_every_release_has(module):
    imported = set()
    for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
        if isinstance(node, ast.ImportFrom):
            imported.add(node.module)
        elif isinstance(node, ast.Import):
            imported.update(each.name for each in node.names)
    assert "vllm" in imported
    ours = {name for name in imported if name.startswith(("cpu_backend", "benchmarks"))}
    assert ours <= {"cpu_backend.errors"}
