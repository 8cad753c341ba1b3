# Owner(s): ["module: functorch"]

import ast
import graphlib
import importlib.util
import unittest

from tool_fixtures import ROOT

from torch_knapsack.install.wheel import find_site


AC = "torch._functorch._activation_checkpointing"
ML = "torch._dynamo.memory_limit"
# A layer may import itself and those before it. Every module under torch/ is in one.
LAYERS = [
    [f"{AC}._knapsack"],
    [f"{AC}.knapsack"],
    ["torch._higher_order_ops"],
    [
        f"{AC}.{x}"
        for x in ["cache", "compat", "peak_limit", "profiler", "settings", "summary"]
    ],
    [f"{AC}.cards", f"{AC}.device", f"{AC}.plan"],
    *([f"{AC}.{x}"] for x in ["analysis", "safety", "memory", "transforms", "problem"]),
    *(
        [f"{AC}.{x}"]
        for x in ["prepare", "tiles", "search", "report", "apply", "distributed"]
    ),
    [f"{AC}.choose", f"{AC}.inference"],
    ["torch._functorch._aot_autograd"],
    ["torch._inductor"],
    ["torch._dynamo.activation_budget", "torch._dynamo.compile_scope"],
    ["torch._dynamo.whole_graphs", f"{ML}.__init__"],
    *([f"{ML}.{x}"] for x in ["trace", "plan", "compile", "host"]),
    [f"{ML}.{x}" for x in ["misuse", "report", "schedule", "step"]],
    [f"{ML}.dispatch"],
    [f"{ML}.controller"],
    ["torch.utils.memory_limit"],
]


def imports(path, package):
    """Every name that a file imports in full, also lazily or only for its types."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(relative, package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def our_imports():
    found = {}
    for path in (ROOT / "torch").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        found[".".join(parts)] = list(imports(path, ".".join(parts[:-1])))
    return found


IMPORTS = our_imports()
# By module, those of ours that it imports, or imports from.
USES = {
    module: {x for name in names for x in (name, name.rpartition(".")[0])}
    & set(IMPORTS)
    for module, names in IMPORTS.items()
}


def layer(module):
    (number,) = (
        number
        for number, names in enumerate(LAYERS)
        if any(f"{module}.".startswith(f"{name}.") for name in names)
    )
    return number


class TestLayout(unittest.TestCase):
    def test_imports_run_one_way(self):
        pairs = [(module, used) for module in USES for used in USES[module]]
        self.assertGreater(len(pairs), 200)
        self.assertEqual([p for p in pairs if layer(p[0]) < layer(p[1])], [])

    def test_no_modules_import_each_other(self):
        order = list(graphlib.TopologicalSorter(USES).static_order())
        self.assertEqual(sorted(order), sorted(USES))

    def test_no_module_imports_a_private_name_of_another(self):
        private = [
            (module, name)
            for module, names in IMPORTS.items()
            for name in names
            if name.rpartition(".")[0] in IMPORTS and name.rpartition(".")[2][0] == "_"
        ]
        self.assertEqual(private, [])

    def test_planning_does_not_import_the_partitioner(self):
        names = (name for names in IMPORTS.values() for name in names)
        self.assertEqual([x for x in names if "_functorch.partitioners" in x], [])

    def test_partitioner_has_one_way_in(self):
        path = find_site() / "torch/_functorch/partitioners.py"
        used = {name.rpartition(".")[0] for name in imports(path, "torch._functorch")}
        self.assertEqual(used & set(IMPORTS), {f"{AC}.choose", f"{AC}.knapsack"})


if __name__ == "__main__":
    unittest.main()
