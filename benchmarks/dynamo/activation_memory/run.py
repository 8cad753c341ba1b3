"""Measure peak memory, recomputation and speed under activation memory budgets.

    python run.py --training --accuracy --backend aot_eager --only llama
    python run.py check --device cuda
    python run.py finetune
    python run.py gpu-time
    python run.py large llama-8b --host 64GiB
    python run.py longest --memory 80GB --host 160GiB
    python run.py loop --only whole ddp
    python run.py planning --stock-partitioners unpatched/partitioners.py
    python run.py report activation_memory.csv --plot peak.png
    python run.py start
    python run.py step-time --only llama
    python run.py steps --limit 70GiB

Each command has its own --help.
"""

import sys

import check
import finetune
import gpu_time
import harness
import large
import longest
import loop
import planning
import report
import start
import step_time
import steps
from common import UsageError


def main(argv: list[str]) -> int:
    commands = {
        "check": check.main,
        "finetune": finetune.main,
        "gpu-time": gpu_time.main,
        "large": large.main,
        "longest": longest.main,
        "loop": loop.main,
        "planning": planning.main,
        "report": report.main,
        "start": start.main,
        "step-time": step_time.main,
        "steps": steps.main,
    }
    try:
        if argv and argv[0] in commands:
            return commands[argv[0]](argv[1:])
        return harness.main(argv)
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted; finished rows are kept", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
