"""No module imports another's private name. Ruff's rule for that skips imports within one package."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_module_imports_anothers_private_name():
    imported = [
        f"{path.relative_to(ROOT)}: {alias.name}"
        for path in [*ROOT.glob("kvbus/**/*.py"), *ROOT.glob("plugins/*/kvbus_*/**/*.py")]
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("kvbus"))
        for alias in node.names
        if alias.name.startswith("_") and alias.name != "_native"
    ]
    assert imported == []
