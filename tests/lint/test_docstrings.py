"""Every public class, function, method and property that is written in Python has its own docstring.

Ruff's rules go by file, and cannot tell which names a package exports.
"""

import ast
import importlib
import inspect
import textwrap

import pytest

PUBLIC_MODULES = ("kvbus", "kvbus.plugin", "kvbus.selection", "kvbus.replay", "kvbus.testing")
# Only pytest calls the methods of `Conformance`, and their names say what they check.
NOT_CALLED_BY_USERS = ("_", "test_", "pytest_")


def is_ours(thing):
    """Whether this is a class or a function of kvbus that is written in Python."""
    module = getattr(thing, "__module__", None) or ""
    in_python = module.startswith("kvbus.") and not module.startswith("kvbus.native")
    return in_python and (inspect.isclass(thing) or inspect.isfunction(thing))


def undocumented(thing):
    # The source is read because `__doc__` can be generated, as it is for dataclasses and named tuples.
    node = ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]
    missing = [] if ast.get_docstring(node) else [node.name]
    if inspect.isclass(thing):
        missing += [
            f"{node.name}.{member.name}"
            for member in node.body
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
            and not member.name.startswith(NOT_CALLED_BY_USERS)
            and not ast.get_docstring(member)
        ]
    return missing


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(name)
    public = [getattr(module, each) for each in module.__all__]
    with_bases = [base for thing in public for base in getattr(thing, "__mro__", [thing])]
    checked = list(filter(is_ours, with_bases))
    assert checked
    assert [missing for thing in checked for missing in undocumented(thing)] == []
