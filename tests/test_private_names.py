"""Only `tensorlink._torch` uses torch's private API."""

import ast
from pathlib import Path

import tensorlink

PACKAGE = Path(tensorlink.__file__).parent
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_exit"}  # of named tuples, and of `os`


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            yield node.attr


def foreign_private_names(source):
    """Private imports from torch, and private attributes that the module has not defined itself."""
    nodes = list(ast.walk(ast.parse(source)))
    own = DOCUMENTED.union(names_defined(nodes))
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if path[0] == "torch":
                    yield from filter(is_private, path)


def test_no_other_module_uses_a_private_name_of_another_library():
    assert list(foreign_private_names("import torch._dynamo\nx._version")) == ["_dynamo", "_version"]
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path.parent.name != "_torch"}
    del sources[PACKAGE / "split" / "_transformers" / "internals.py"]  # which is to transformers what that is to torch
    sources[PACKAGE / "_client.py"] += sources.pop(PACKAGE / "_for_pipelines.py")  # which reads a client's own
    found = {path.name: list(foreign_private_names(source)) for path, source in sources.items()}
    assert {name: uses for name, uses in found.items() if uses} == {}
