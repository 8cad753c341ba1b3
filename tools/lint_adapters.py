"""The lintrunner adapters that the lintrunner-adapters package does not have."""

import argparse
import ast
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import isort
import usort


_Findings = Iterator[dict[str, object]]


def _run(*command: str, stdin: str = "", ok: tuple[int, ...] = (0,)) -> str:
    result = subprocess.run(command, input=stdin, capture_output=True, text=True)
    # A tool that fails with no findings has crashed, and must not pass for clean.
    if result.returncode not in ok or (result.returncode and not result.stdout):
        sys.exit(f"{command[0]} exited with {result.returncode}:\n{result.stderr}")
    return result.stdout


def pyfmt(paths: list[Path]) -> _Findings:
    """isort for the blank lines, usort for the order, then ruff, as upstream does."""
    config = isort.Config(settings_path=str(Path.cwd()))
    for path in paths:
        original = path.read_text(encoding="utf-8")
        text = isort.code(original, config=config)
        text = usort.usort_string(text, usort.Config.find(path), path)
        text = _run("ruff", "format", f"--stdin-filename={path}", stdin=text)
        if text != original:
            yield dict(
                path=str(path),
                description="Run `make format`.",
                original=original,
                replacement=text,
            )


def pyrefly(paths: list[Path]) -> _Findings:
    command = ["pyrefly", "check", "--output-format=json"]
    command += ["--python-interpreter-path", sys.executable]
    inside = [
        path for path in paths if path.resolve().is_relative_to(Path("torch").resolve())
    ]
    outside = [path for path in paths if path not in inside]
    # Relative imports need the root on the path. It would hide from the others that
    # our knapsack.py is spliced into upstream's.
    for group, flags in ((inside, ["--search-path=."]), (outside, [])):
        if group:
            output = _run(*command, *flags, *map(str, group), ok=(0, 1))
            for error in json.loads(output)["errors"]:
                yield {
                    key: error[key] for key in ("path", "line", "name", "description")
                }


def codespell(paths: list[Path]) -> _Findings:
    for row in _run("codespell", *map(str, paths), ok=(0, 65)).splitlines():
        path, line, description = row.split(":", 2)
        yield dict(path=path, line=int(line), description=description.strip())


def owners(paths: list[Path]) -> _Findings:
    pattern = re.compile(r'^# Owner\(s\): \["(module|oncall): .+"\]$', re.MULTILINE)
    for path in paths:
        if not pattern.search(path.read_text(encoding="utf-8")):
            yield dict(path=str(path), description='Add # Owner(s): ["module: ..."]')


def has_main(paths: list[Path]) -> _Findings:
    for path in paths:
        if not any(
            isinstance(node, ast.If)
            and ast.unparse(node.test) == "__name__ == '__main__'"
            and re.search(r"\b(run_tests|unittest\.main)\(", ast.unparse(node))
            for node in ast.parse(path.read_bytes()).body
        ):
            yield dict(path=str(path), description="Call run_tests() under __main__.")


_LINTERS: dict[str, Callable[[list[Path]], _Findings]] = {
    "PYFMT": pyfmt,
    "PYREFLY": pyrefly,
    "CODESPELL": codespell,
    "TESTOWNERS": owners,
    "TEST_HAS_MAIN": has_main,
}


def main() -> None:
    parser = argparse.ArgumentParser(fromfile_prefix_chars="@")
    parser.add_argument("code", choices=_LINTERS)
    parser.add_argument("paths", nargs="+", type=Path)
    args = parser.parse_args()
    defaults = dict(code=args.code, name=args.code.lower(), severity="error")
    for finding in _LINTERS[args.code](args.paths):
        print(json.dumps(defaults | finding))


if __name__ == "__main__":
    main()
