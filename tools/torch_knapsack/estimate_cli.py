"""The ``estimate`` command. Torch is imported only once it runs."""

import argparse
import contextlib
import sys
from typing import Any

from .errors import require_patched, ToolError
from .garbage import collecting_by_hand


class _Unprepared(ToolError):
    exit_status = 2


def add_command(subparsers: Any) -> None:
    about = "say whether a training step fits a card, without the card or the weights"
    command = subparsers.add_parser(
        "estimate",
        help=about,
        description=about,
        epilog="The exit status is 0 if it fits, 1 if not, and 2 for bad input.",
        argument_default=argparse.SUPPRESS,
    )
    command.set_defaults(run=_run)
    add = command.add_argument
    add("model", help="a Hugging Face name or folder, or MODULE:FUNCTION")
    add("--card", required=True, help="a name such as H100, or a size such as 24GiB")
    add("--batch-size", metavar="N", help="on each card (default: 1)")
    add("--seq-len", metavar="N", help="such as 8192 or 8k (default: 2048)")
    add("--image-size", metavar="PIXELS", help="such as 1024 or 1280x720")
    add("--images", metavar="N", help="in each row of a vision-language model's batch")
    add("--frames", metavar="N", help="of a video")
    add("--find", metavar="SIZE", help="the largest batch-size or seq-len that fits")
    add("--limit", help="a size, or a share of the card (default: 90%%)")
    add("--host", metavar="SIZE", help="host memory to offload to, for each card")
    add("--dtype", help="of the weights (default: bfloat16)")
    add(
        "--autocast",
        nargs="?",
        const="bfloat16",
        metavar="DTYPE",
        help="bfloat16 or float16",
    )
    add("--optimizer", help="as Trainer names it (default: adamw_torch_fused)")
    add("--accumulate", metavar="N", help="batches in one optimizer step")
    add("--lora", metavar="RANK", help="train only adapters of this rank")
    add("--lora-modules", nargs="+", metavar="NAME", help="default: all linear layers")
    add("--load-in-4bit", action="store_true", help="with --lora, as QLoRA does")
    add("--cards", metavar="N", help="shard over so many with FSDP2")
    add("--compile", metavar="HOW", help="layers, or whole: slower to answer")
    add("--trust-remote-code", action="store_true", help="run the repository's code")
    add("--plot", metavar="IMAGE", help="draw step time against memory here")
    add("--json", action="store_true", help="print one JSON object")


@collecting_by_hand()  # It would take a third of the time of the imports.
def _run(args: argparse.Namespace) -> int:
    require_patched(_Unprepared)
    from .estimate import estimate

    options = {k: v for k, v in vars(args).items() if k not in ("command", "run")}
    wants_json = options.pop("json", False)
    # A model's own prints must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        answer = estimate(**options, progress=lambda text: print(text, flush=True))
    print(answer.to_json() if wants_json else answer)
    return 0 if answer.fits else 1
