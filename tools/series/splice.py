"""Puts a file of our definitions into upstream's file of the same name."""

import ast
import sys

from torch_knapsack.errors import ToolError


_Import = ast.Import | ast.ImportFrom


def splice(upstream: str, ours: str, function: str) -> str:
    """Merges our imports into upstream's, and replaces ``function`` by our body.

    What precedes our first import describes the file in this repository, and is
    left out.
    """
    their_module = ast.parse(upstream)
    their_imports = _leading_imports(their_module)
    our_imports = _leading_imports(ast.parse(ours))
    last = their_module.body[-1]
    if not isinstance(last, ast.FunctionDef) or last.name != function:
        raise ToolError(f"{function} is not the last definition in upstream's file")
    if not their_imports or not our_imports:
        raise ToolError("both files must start with their imports")

    lines = upstream.splitlines(keepends=True)
    start = min(node.lineno for node in [last, *last.decorator_list])
    body = ours.splitlines(keepends=True)[our_imports[-1].end_lineno :]
    return "".join(
        [
            *lines[: their_imports[0].lineno - 1],
            _format_imports(their_imports + our_imports),
            *lines[their_imports[-1].end_lineno : start - 1],
            "".join(body).lstrip("\n"),
        ]
    )


def _leading_imports(module: ast.Module) -> list[_Import]:
    imports = []
    for node in module.body[ast.get_docstring(module) is not None :]:
        if not isinstance(node, _Import):
            break
        imports.append(node)
    return imports


def _section(module: str) -> int:
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return 0 if top == "__future__" else 1
    return {"torch": 3, "": 4}.get(top, 2)


def _format_imports(imports: list[_Import]) -> str:
    """Each import once, in the order that upstream's formatter gives them."""
    statements: dict[tuple[int, bool, str], set[str]] = {}
    for node in imports:
        for name in map(ast.unparse, node.names):
            if isinstance(node, ast.Import):
                statements[_section(name.split()[0]), False, name] = set()
            else:
                module = "." * node.level + (node.module or "")
                statements.setdefault((_section(module), True, module), set()).add(name)

    sections: dict[int, str] = {}
    for (section, is_from, module), names in sorted(statements.items()):
        ordered = sorted(names, key=lambda name: (name.lower(), name))
        text = f"import {module}"
        if is_from:
            text = f"from {module} import {', '.join(ordered)}"
            if len(text) > 88:
                rows = "".join(f"    {name},\n" for name in ordered)
                text = f"from {module} import (\n{rows})"
        sections[section] = f"{sections.get(section, '')}{text}\n"
    return "\n".join(sections.values())
