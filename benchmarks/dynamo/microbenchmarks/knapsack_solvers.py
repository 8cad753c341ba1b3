"""Time, memory and answer quality of the activation checkpointing knapsack solvers.

    python knapsack_solvers.py paper irreducible
    python knapsack_solvers.py models --model-instances DIR
    python knapsack_solvers.py public --knapsack-instances DIR

Each solver runs in a forked process on one thread, under caps on memory and CPU
time, so a failure is a cell of the table. Linux only. scipy adds ``ilp`` and
``highs``, and ortools adds its branch and bound.
"""

import argparse
import csv
import importlib
import importlib.util
import json
import math
import multiprocessing
import os
import random
import resource
import runpy
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch._functorch._activation_checkpointing import knapsack


KNAPSACK_PY = Path("torch/_functorch/_activation_checkpointing/knapsack.py")
SOLVERS = ("ours", "dp", "hirschberg", "greedy", "ilp", "highs", "ortools")
DP_GRID = 10_000
# (n, W), up to the largest size in Maczan, arXiv:2608.08740.
PAPER_SIZES = (
    (10, 140_000_000),
    (100, 200_000_000),
    (500, 300_000_000),
    (2000, 380_000_000),
)


@dataclass
class Case:
    name: str
    weights: list[int]
    values: list[int]
    capacity: int
    optimum: int | None = None
    # The weight that the partitioner would hand to a stock solver as 1.0.
    span: float | None = None


@dataclass
class Result:
    status: str = "ok"
    seconds: float | None = None
    added_mb: float | None = None
    value: int | None = None
    over_budget: bool | None = None
    proven_gap: float | None = None


# Converts a case outside the timed region. The call that it returns gives the
# saved indices and, if the solver reports one, the proven relative gap.
Solver = Callable[[Case], Callable[[], tuple[list[int], float | None]]]


def generate(family: str, n: int, capacity: int, seed: int) -> Case:
    """Pisinger's families, with a total weight of about twice the capacity."""
    rng = random.Random(f"{family} {n} {capacity} {seed}")
    top = max(2, 4 * capacity // n)
    weights = [rng.randint(1, top) for _ in range(n)]
    while family == "equal-density" and math.gcd(*weights) > 1:
        weights[0] += 1
    value_of = {
        "uncorrelated": lambda w: rng.randint(1, top),
        "weak": lambda w: max(1, w + rng.randint(-top // 10, top // 10)),
        "strong": lambda w: w + top // 10,
        "equal-density": lambda w: w,
    }[family]
    name = f"{family} n={n} W={capacity:.1e}"
    return Case(name, weights, list(map(value_of, weights)), capacity)


def read_instances(folder: Path | None, option: str) -> list[tuple[str, Any]]:
    if folder is None:
        print(f"Skipped: {option} names no folder.")
        return []
    paths = sorted(folder.glob("*.json"))
    if not paths:
        sys.exit(f"{option}: no JSON files in {folder}")
    return [(path.stem, json.loads(path.read_text())) for path in paths]


def model_cases(args: argparse.Namespace) -> Iterator[Case]:
    for name, data in read_instances(args.model_instances, "--model-instances"):
        span = data["bytes"][0] / data["memory"][0]
        for tenths in range(1, 8):
            yield Case(
                f"{name} {tenths / 10}",
                data["bytes"],
                data["runtime"],
                int(span * tenths / 10),
                span=span,
            )


def public_cases(args: argparse.Namespace) -> Iterator[Case]:
    for name, data in read_instances(args.knapsack_instances, "--knapsack-instances"):
        yield Case(
            name, data["weights"], data["values"], data["capacity"], data["optimum"]
        )


def paper_cases(args: argparse.Namespace) -> Iterator[Case]:
    for family in ("uncorrelated", "weak", "strong"):
        for n, capacity in PAPER_SIZES:
            yield generate(family, n, capacity, args.seed)


def irreducible_cases(args: argparse.Namespace) -> Iterator[Case]:
    for capacity in (10**4, 10**5, 10**6, 10**7):
        for n in (20, 100, 1000):
            yield generate("equal-density", n, capacity, args.seed)
    # Every subset weighs 0 or 1 modulo 3 and the capacity is 2 modulo 3, so no
    # choice meets the bound and no search can stop early.
    for capacity in (10**4, 10**7):
        for n in (20, 100, 1000):
            case = generate("equal-density", n, capacity // 3, args.seed)
            weights = [3 * weight for weight in case.weights]
            weights[0] += 1
            name = f"no-exact-fill n={n} W={capacity:.1e}"
            yield Case(name, weights, weights, 3 * case.capacity + 2)


SUITES = {
    "models": model_cases,
    "public": public_cases,
    "paper": paper_cases,
    "irreducible": irreducible_cases,
}


def find_knapsack(paths: list[Path], patched: bool) -> Path | None:
    for path in paths:
        if path.is_file() and ("def solve_knapsack" in path.read_text()) == patched:
            return path
    return None


def import_knapsack(path: Path) -> ModuleType:
    """Import ``path`` in place of the installed module, which may be a stock one."""
    package = sys.modules[knapsack.__name__.rpartition(".")[0]]
    with mock.patch.object(package, "__path__", [str(path.parent)]):
        del sys.modules[knapsack.__name__]
        return importlib.import_module(knapsack.__name__)


def stock_solver(function: Callable[..., Any], on_grid: bool = False) -> Solver:
    def prepare(case: Case) -> Callable[[], tuple[list[int], None]]:
        # Dividing by the grid gives the DP solvers one cell per unit of weight.
        span = case.span or (DP_GRID if on_grid else 1)
        memory = [weight / span for weight in case.weights]
        return lambda: (function(memory, case.values, case.capacity / span)[1], None)

    return prepare


def our_solver(function: Callable[..., Any]) -> Solver:
    def solve(case: Case) -> tuple[list[int], float]:
        value, saved, bound, proved = function(case.weights, case.values, case.capacity)
        return saved, 0.0 if proved else 1 - value / bound

    return lambda case: lambda: solve(case)


def solve_highs(case: Case) -> tuple[list[int], None]:
    """HiGHS asked for the optimum. ``ilp`` is HiGHS at its default gap of 1e-4."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    result = milp(
        [-value for value in case.values],
        constraints=LinearConstraint([case.weights], ub=case.capacity),
        integrality=1,
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": 0},
    )
    return [i for i, taken in enumerate(result.x) if taken > 0.5], None


def solve_ortools(case: Case) -> tuple[list[int], None]:
    from ortools.algorithms.python.knapsack_solver import KnapsackSolver, SolverType

    kind = SolverType.KNAPSACK_MULTIDIMENSION_BRANCH_AND_BOUND_SOLVER
    solver = KnapsackSolver(kind, "knapsack")
    solver.init(case.values, [case.weights], [case.capacity])
    solver.solve()
    return list(filter(solver.best_solution_contains, range(len(case.values)))), None


def load_solvers(args: argparse.Namespace) -> dict[str, Solver]:
    roots = [*sys.path, Path(__file__).resolve().parents[3]]
    paths = [Path(knapsack.__file__), *(Path(root) / KNAPSACK_PY for root in roots)]
    solvers = {
        "dp": stock_solver(knapsack.dp_knapsack, on_grid=True),
        "greedy": stock_solver(knapsack.greedy_knapsack),
    }
    if ours := find_knapsack(paths, patched=True):
        solvers["ours"] = our_solver(import_knapsack(ours).solve_knapsack)
    if args.stock_knapsack:
        paths = [args.stock_knapsack]
    if stock := find_knapsack(paths, patched=False):
        function = runpy.run_path(str(stock))["dp_knapsack_sliding_hirschberg"]
        solvers["hirschberg"] = stock_solver(function, on_grid=True)
    elif args.stock_knapsack:
        sys.exit(f"--stock-knapsack: {paths[0]} is not an unpatched knapsack.py")
    if importlib.util.find_spec("scipy"):
        importlib.import_module("scipy.optimize")
        solvers["ilp"] = stock_solver(knapsack.ilp_knapsack)
        solvers["highs"] = lambda case: lambda: solve_highs(case)
    if importlib.util.find_spec("ortools"):
        solvers["ortools"] = lambda case: lambda: solve_ortools(case)
    needs = {
        "ours": "a patched PyTorch",
        "hirschberg": "--stock-knapsack",
        "ilp": "scipy",
        "highs": "scipy",
        "ortools": "ortools",
    }
    for name in args.solvers:
        if name not in solvers:
            print(f"Skipped: {name} needs {needs[name]}.")
    return {name: solvers[name] for name in args.solvers if name in solvers}


def memory_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


def measure(
    solver: Solver, case: Case, args: argparse.Namespace, pipe: Connection
) -> None:
    # HiGHS prints debugging lines, which would land in the table.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    solver(Case("warm-up", [3, 4, 5], [4, 5, 7], 8))()
    solve = solver(case)
    cap = memory_bytes("VmSize") + int(args.memory_cap * 1e9)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.setitimer(signal.ITIMER_PROF, args.time_cap)
    before = memory_bytes("VmRSS")
    times: list[float] = []
    try:
        start = time.process_time()
        saved, gap = solve()
        times.append(time.process_time() - start)
        added = memory_bytes("VmHWM") - before
        signal.setitimer(signal.ITIMER_PROF, 0)
        while sum(times) < args.min_time:
            start = time.process_time()
            solve()
            times.append(time.process_time() - start)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            pipe.send(Result("out of memory"))
            return
        raise
    pipe.send(
        Result(
            seconds=statistics.median(times),
            added_mb=added / 1e6,
            value=sum(case.values[i] for i in saved),
            over_budget=sum(case.weights[i] for i in saved) > case.capacity,
            proven_gap=gap,
        )
    )


def run(solver: Solver, case: Case, args: argparse.Namespace) -> Result:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=measure, args=(solver, case, args, sender))
    process.start()
    process.join()
    if receiver.poll():
        return receiver.recv()
    if process.exitcode == -signal.SIGPROF:
        return Result(f"> {args.time_cap:g} s")
    return Result(f"failed ({process.exitcode})")


def describe(result: Result, best: int) -> str:
    if result.seconds is None or result.added_mb is None or result.value is None:
        return result.status
    seconds = result.seconds
    notes = [f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"]
    if result.added_mb >= 1:
        notes.append(f"{result.added_mb:.0f} MB")
    if result.over_budget:
        notes.append("over budget")
    elif result.value < best:
        notes.append(f"short {1 - result.value / best:.0e}")
    if result.proven_gap:
        notes.append(f"gap {result.proven_gap:.0e}")
    return ", ".join(notes)


def summarize(rows: list[dict[str, Result]]) -> None:
    for name in rows[0]:
        ratios = [
            theirs / ours
            for row in rows
            if (theirs := row[name].seconds) and (ours := row["ours"].seconds)
        ]
        if name != "ours" and ratios:
            print(
                f"- {name} / ours: {statistics.geometric_mean(ratios):.3g}x in "
                f"geometric mean, least {min(ratios):.3g}x; both finished "
                f"{len(ratios)} of {len(rows)}, {name} was faster in "
                f"{sum(ratio < 1 for ratio in ratios)} and over budget in "
                f"{sum(bool(row[name].over_budget) for row in rows)}"
            )
    proved = sum(row["ours"].proven_gap == 0 for row in rows)
    print(f"- ours proved {proved} of {len(rows)} optimal")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="+", choices=[*SUITES, "all"])
    add("--solvers", nargs="+", choices=SOLVERS, default=SOLVERS)
    add("-k", "--filter", default="", help="only cases with this in their name")
    add("--model-instances", type=Path, help="JSON files: bytes, memory, runtime")
    add(
        "--knapsack-instances",
        type=Path,
        help="JSON files: weights, values, capacity, optimum",
    )
    add(
        "--stock-knapsack",
        type=Path,
        help="an unpatched knapsack.py, for `hirschberg` (default: from sys.path)",
    )
    add("--memory-cap", type=float, default=8, help="GB that a solver may add")
    add("--time-cap", type=float, default=60, help="CPU seconds for one solve")
    add("--min-time", type=float, default=0.1, help="repeat for this many seconds")
    add("--seed", type=int, default=0, help="for the generated cases")
    add("--output", type=Path, help="also write the results to this CSV file")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    torch.set_num_threads(1)
    solvers = load_solvers(args)
    print(
        f"PyTorch {torch.__version__}. Median CPU time and added peak resident "
        "memory.\nshort: below the best known value by this share. gap: not proved "
        "optimal, but within this share."
    )
    records = []
    for suite in SUITES if "all" in args.suites else args.suites:
        print(f"\n## {suite}\n")
        cases = [case for case in SUITES[suite](args) if args.filter in case.name]
        if not cases:
            continue
        print(f"| case | {' | '.join(solvers)} |\n{'| --- ' * (len(solvers) + 1)}|")
        rows = []
        for case in cases:
            row = {name: run(solver, case, args) for name, solver in solvers.items()}
            feasible = [r.value or 0 for r in row.values() if not r.over_budget]
            best = case.optimum or max(feasible, default=0)
            cells = [describe(result, best) for result in row.values()]
            print(f"| {case.name} | {' | '.join(cells)} |", flush=True)
            rows.append(row)
            records += [
                dict(suite=suite, case=case.name, solver=name, best=best, **asdict(r))
                for name, r in row.items()
            ]
        if "ours" in solvers:
            print()
            summarize(rows)
    if args.output and records:
        with args.output.open("w", newline="") as file:
            writer = csv.DictWriter(file, records[0])
            writer.writeheader()
            writer.writerows(records)


if __name__ == "__main__":
    main()
