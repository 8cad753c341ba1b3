# Owner(s): ["module: functorch"]

import ast
import importlib.util
import unittest

from tool_fixtures import ROOT

from torch_knapsack.wheel import find_site


AC = "torch._functorch._activation_checkpointing"
# A layer may import itself and those before it.
LAYERS = [
    ("compat", "knapsack", "profiler", "settings", "peak_limit", "summary"),
    ("graph",),
    ("plan",),
    ("budget", "peak", "tiles", "emit"),
    ("prepare", "ranks", "report"),
    ("choose",),
]


def imports(path, package):
    """Every name that a file imports, lazily or not, in full."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(relative, package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def our_imports():
    for path in ROOT.joinpath(*AC.split(".")).rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for name in imports(path, ".".join(parts[:-1])):
            yield ".".join(parts), name


def layer(name):
    first = name.removeprefix(f"{AC}.").split(".")[0]
    if first.startswith("knapsack") or first == "graph_info_provider":
        return 0
    return next(number for number, names in enumerate(LAYERS) if first in names)


class TestLayout(unittest.TestCase):
    def test_imports_run_one_way(self):
        pairs = [pair for pair in our_imports() if pair[1].startswith(AC)]
        self.assertGreater(len(pairs), 50)
        self.assertEqual([p for p in pairs if layer(p[0]) < layer(p[1])], [])

    def test_planning_imports_neither_the_partitioner_nor_inductor(self):
        banned = ("torch._functorch.partitioners", "torch._inductor")
        self.assertEqual([p for p in our_imports() if p[1].startswith(banned)], [])

    def test_partitioner_has_one_way_in(self):
        path = find_site() / "torch/_functorch/partitioners.py"
        ours = {module for module, _ in our_imports()} - {f"{AC}.knapsack"}
        used = {name.rpartition(".")[0] for name in imports(path, "torch._functorch")}
        self.assertEqual(used & {*ours, AC, f"{AC}.graph"}, {f"{AC}.choose"})


if __name__ == "__main__":
    unittest.main()
