import argparse
import sys
from pathlib import Path

from torch_knapsack.errors import ToolError
from . import checks, tree
from .project import Project


def _run(args: argparse.Namespace) -> list[str]:
    project = Project(args.root)
    if args.command == "edit":
        tree.edit(project)
        print(f"Commit in {project.tree}, then run `make patches`")
        return []
    if args.command == "export":
        tree.export(project, force=args.force)
        print(*project.patchset().patches, sep="\n")
        return []
    if args.command == "check-current":
        return list(checks.current(project))
    if args.command == "check-applies":
        return [*checks.size(project), *checks.applies(project)]
    return list(checks.own_tests(project, args.python.absolute(), args.stacks))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m series")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2])
    add = parser.add_subparsers(dest="command", required=True).add_parser
    add("edit", help="import patches/ into build/series")
    add("export", help="write patches/").add_argument("--force", action="store_true")
    add("check-current", help="patches/ is up to date, and holds all our files")
    add("check-applies", help="the series is small enough, and fits every release")
    tests = add("check-tests", help="each patch passes its tests on what it needs")
    tests.add_argument("python", type=Path, help="an interpreter with pytest and torch")
    tests.add_argument("--stacks", type=int, nargs="+", default=(), metavar="NUMBER")
    try:
        problems = _run(parser.parse_args(argv))
    except (ToolError, OSError) as error:
        problems = [str(error)]
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
