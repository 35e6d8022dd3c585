"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "opnet"
#: Each may import only those before it.
LAYERS = [
    *[
        "errors",
        "fields",
        "files",
        "memory",
        "trust",
        "plugins",
        "config",
        "numerics",
        "geometry",
        "model",
        "data",
        "problem",
        "solvers",
        "report",
        "fit",
    ],
    *["planning", "architectures", "runs", "launch", "cli", "__init__", "__main__"],
]


def imported_by(file):
    """Modules of the package, as tuples of names. An import inside a function counts too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "opnet":
            source = tuple(node.module.split(".")[1:])
            is_package = PACKAGE.joinpath(*source).is_dir()
            yield from ((*source, name.name) if is_package else source for name in node.names)


IMPORTS = {
    file.relative_to(PACKAGE).with_suffix("").parts: set(imported_by(file)) for file in PACKAGE.rglob("*.py")
}


def test_no_layer_imports_a_later_one():
    pairs = [(module, other) for module, others in IMPORTS.items() for other in others]
    assert [pair for pair in pairs if LAYERS.index(pair[0][0]) < LAYERS.index(pair[1][0])] == []


def test_no_modules_import_each_other_in_a_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) >= set(IMPORTS)
