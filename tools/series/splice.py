"""Puts a file of our definitions into upstream's file of the same name."""

import ast
import io
import sys
from typing import NamedTuple

from torch_knapsack.errors import ToolError


_Import = ast.Import | ast.ImportFrom


class Parts(NamedTuple):
    """A spliced file, or upstream's own, in the order of its text."""

    head: str  # the docstring and the imports
    theirs: str  # the definitions of upstream's that stay
    body: str


def splice(upstream: str, ours: str, function: str) -> str:
    """Our docstring, both files' imports, then upstream's definitions, in which our
    body replaces ``function``. Comments above our imports are left out.
    """
    their_module, our_module = ast.parse(upstream), ast.parse(ours)
    their_imports = _leading_imports(their_module)
    our_imports = _leading_imports(our_module)
    if not their_imports or not our_imports:
        raise ToolError("both files must start with their imports")

    docstring = ""
    if ast.get_docstring(our_module) is not None:
        docstring = f"{ast.get_source_segment(ours, our_module.body[0])}\n\n"
    head = docstring + "".join(_lines(upstream)[: their_imports[0].lineno - 1])
    head += _format_imports(their_imports + our_imports)
    body = "".join(_lines(ours)[our_imports[-1].end_lineno :]).lstrip("\n")
    return f"{head}{split(upstream, upstream, function).theirs}\n\n{body}"


def split(text: str, upstream: str, function: str) -> Parts:
    """Takes apart any version of the file: ``upstream`` itself, or a patched one."""
    *kept, last = ast.parse(upstream).body
    if getattr(last, "name", None) != function:
        raise ToolError(f"{function} is not the last definition in upstream's file")
    module = ast.parse(text)
    if not (imports := _leading_imports(module)):
        raise ToolError("the file must start with its imports")
    start = end = imports[-1].end_lineno
    if boundary := getattr(kept[-1], "name", None):
        ends = [n.end_lineno for n in module.body if getattr(n, "name", "") == boundary]
        if not ends:
            raise ToolError(f"upstream's {boundary} is gone")
        end = ends[0]
    lines = _lines(text)
    return Parts(*map("".join, (lines[:start], lines[start:end], lines[end:])))


def _lines(text: str) -> list[str]:
    # str.splitlines also breaks at characters that the parser does not count.
    return io.StringIO(text).readlines()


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
