"""
Compare ``torch-knapsack estimate`` with the allocator of the mock GPU.

Each case is estimated, and then trained on the mock, which needs a patched CUDA build.
--published, --speed and --time need none.
"""

import argparse
import contextlib
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from .cases import CASES, LLAMA_3B, SEARCHES, TIMED
from .published import STEPS


_TOLERANCE = 0.05
_ABOVE = 1.15
_RATIO_TOLERANCE = 0.1


@contextlib.contextmanager
def _saved(model: tuple[str, dict[str, Any]]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(model[0], **model[1]).save_pretrained(folder)
        yield folder


def _run(command: list[str], log: Any) -> Any:
    path = os.pathsep.join(
        [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH", "")]
    )
    done = subprocess.run(
        [sys.executable, *command],
        stdout=subprocess.PIPE,
        stderr=log,
        # No run starts from the plans that another has stored.
        env={**os.environ, "PYTHONPATH": path, "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"},
        text=True,
    )
    if not done.stdout.strip():
        sys.exit(f"{' '.join(command)} failed; --verbose shows why")
    return json.loads(done.stdout)


def _estimate(folder: str, card: str, options: dict[str, Any], log: Any) -> Any:
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value
    ]
    command = ["-m", "torch_knapsack", "estimate", folder, "--card", card, "--json"]
    return _run([*command, *flags], log)


def _on_mock(folder: str, options: Any, answer: Any, arm: str, log: Any) -> Any:
    is_hopper = answer["card"].startswith("NVIDIA H")
    # A rival's peak is wanted even if the card is too small for it.
    nbytes = answer["card_bytes"] if arm in ("layers", "whole") else 2**40
    mock = ["-m", "mock_gpu", "--skip-triton", "--host", "512GiB"]
    mock += ["--name", answer["card"], "--memory", f"{nbytes // 2**20}MiB"]
    mock += ["--attention", "cudnn" if is_hopper else "flash"]
    return _run(
        [*mock, "-m", "check_estimate.train", json.dumps([folder, options, arm])], log
    )


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _compare(name: str, folder: str, rivals: bool, log: Any) -> bool:
    case = CASES[name]
    answer = _estimate(folder, case.card, case.options, log)
    peaks = {case.options.get("compile", "layers"): answer["peak_bytes"]}
    if rivals:
        peaks = {k: v["peak_bytes"] for k, v in answer["rivals"].items() if v}
    errors = []
    for arm, predicted in peaks.items():
        measured = _on_mock(folder, case.options, answer, arm, log) or math.nan
        errors.append(predicted / measured - 1)
        sizes = (f"{n / 2**30:.2f}" for n in (predicted, measured))
        _print_row(name, case.card, arm, *sizes, f"{errors[-1]:+.1%}")
    return all(abs(error) <= _TOLERANCE for error in errors)


def _check_search(name: str, folder: str, arm: str, log: Any) -> bool:
    case, size = CASES[name], SEARCHES[name]
    answer = _estimate(folder, case.card, {**case.options, "find": size}, log)
    counts = answer[size], math.ceil(_ABOVE * answer[size])
    trains = [
        _on_mock(folder, {**case.options, size: count}, answer, arm, log) is not None
        for count in counts
    ]
    verdicts = ("trains" if x else "does not fit" for x in trains)
    _print_row(name, case.card, size, *map("{}: {}".format, counts, verdicts))
    return trains == [True, False]


def _time(log: Any) -> None:
    def usage() -> tuple[float, int]:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime, used.ru_maxrss

    times = []
    for name, case in TIMED.items():
        with _saved(case.model) as folder:
            before, _ = usage()
            _estimate(folder, case.card, case.options, log)
        after, most_kib = usage()
        times.append(after - before)
        ratio = f"{times[-1] / times[0]:.1f}x"
        _print_row(name, f"{times[-1]:.0f} s", ratio, f"at most {most_kib >> 10} MiB")


def _published(log: Any) -> None:
    def report(name: str, published_gib: float, nbytes: int) -> None:
        error = nbytes / 2**30 / published_gib - 1
        _print_row(
            name, f"{published_gib:.2f}", f"{nbytes / 2**30:.2f}", f"{error:+.1%}"
        )

    def rival(answer: Any, name: str = "nothing") -> int:
        return answer["rivals"][name]["peak_bytes"]

    # A second batch finds the first one's gradients, as Liger's repeats do.
    head = {"optimizer": "sgd", "accumulate": 2}
    for rows, mib in ((4096, 6092.3), (32768, 27582.5)):
        options = {**head, "batch_size": rows}
        answer = _estimate("check_estimate.head:make_step", "A100-80GB", options, log)
        report(f"head, {rows} rows", mib / 1024, rival(answer))
    with _saved(LLAMA_3B) as folder:
        lora = {"lora": 32, "lora_modules": "q_proj,v_proj"}
        options = {
            **lora,
            "batch_size": 4,
            "seq_len": 768,
            "optimizer": "adamw-foreach",
        }
        report("PEFT", 20.76, rival(_estimate(folder, "L40S", options, log)))
        options = {"batch_size": 2, "seq_len": 4096}
        answer = _estimate(folder, "A100-80GB", options, log)
    report("torchtune, eager", 60.0, rival(answer))
    report("torchtune, compiled", 51.0, answer["peak_bytes"])
    report("torchtune, and a chunked loss", 42.9, answer["peak_bytes"])
    report("torchtune, and checkpointing", 24.9, rival(answer, "compiled_expert"))


def _speed(log: Any) -> bool:
    """Whether each time is within what answers claim, and each ratio to torchtune's first."""
    answers, errors, passed = {}, [], True
    for name, (case, row, seconds) in STEPS.items():
        if (key := repr(case)) not in answers:
            with _saved(case.model) as folder:
                answers[key] = _estimate(folder, case.card, case.options, log)
        answer = answers[key]
        predicted = (answer["rivals"][row] if row else answer)["seconds"]
        errors.append(predicted / seconds - 1)
        ratio = (1 + errors[-1]) / (1 + errors[0]) - 1 if "torchtune" in name else 0
        cells = f"{seconds:.2f}", f"{predicted:.2f}", f"{errors[-1]:+.0%}"
        _print_row(name, *cells, f"{ratio:+.0%}" if ratio else "")
        passed &= (
            abs(errors[-1]) <= answer["time_error"] and abs(ratio) <= _RATIO_TOLERANCE
        )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser("python -m check_estimate", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE")
    parser.add_argument("--verbose", action="store_true", help="show what runs print")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--rivals", action="store_true", help="compare the eager steps' peaks")
    add(
        "--find",
        choices=("layers", "whole"),
        help="train the largest size, and one 15%% larger, on a model compiled so",
    )
    add("--published", action="store_true", help="estimate steps with published peaks")
    add("--speed", action="store_true", help="estimate steps with published times")
    add("--time", action="store_true", help="measure the command's CPU time and memory")
    args = parser.parse_args()
    log, passed = None if args.verbose else subprocess.DEVNULL, []
    if args.speed:
        return 0 if _speed(log) else 1
    if args.published or args.time:
        (_time if args.time else _published)(log)
        return 0
    if args.find and (unknown := set(args.only or ()) - SEARCHES.keys()):
        parser.error(f"--find has no size to look for in {', '.join(unknown)}")
    for name in args.only or (SEARCHES if args.find else CASES):
        with _saved(CASES[name].model) as folder:
            if args.find:
                passed.append(_check_search(name, folder, args.find, log))
            else:
                passed.append(_compare(name, folder, args.rivals, log))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
