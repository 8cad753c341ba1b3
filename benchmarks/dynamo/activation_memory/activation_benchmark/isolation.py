"""
Runs work in a process and with a compile cache of its own.

No arm can then answer from another's compiled graph, and one that runs out of memory
takes nothing else with it.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, TypeVar

from activation_benchmark.arms import ArmFailed, InvalidStep, Settings

import torch
import torch._functorch.config
import torch._inductor.config


_T = TypeVar("_T")


class _Paused:
    """A child's word that it waits for its turn."""


def _process_context(preload: Sequence[str]) -> Any:
    # Importing Inductor asks for the GPUs, after which a fork cannot use them.
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    if not can_fork or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    # The server only imports, so each child starts clean and in milliseconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "torch._inductor.compile_fx", *preload]
    )
    return context


class Job(Generic[_T]):
    """
    Starts ``work(pause)`` in a new process, which leaving the context kills.

    ``work`` and its result must be picklable. It may call ``pause()`` once, which
    returns when the parent asks for the result.
    """

    def __init__(
        self, work: Callable[[Callable[[], None]], _T], settings: Settings
    ) -> None:
        context = _process_context(settings.preload)
        # The profiler would print two lines for every measurement.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")

        self._timeout_s = settings.timeout_s
        self._messages: list[Any] = []
        with contextlib.ExitStack() as stack:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            self._pipe, child_pipe = context.Pipe()
            stack.enter_context(self._pipe)
            args = (work, settings, cache, child_pipe)
            self._process = context.Process(target=_child, args=args)
            with child_pipe:
                self._process.start()
            stack.callback(self._process.join)
            stack.callback(self._process.kill)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> "Job[_T]":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait(self) -> None:
        """Block until the work has paused, ended or timed out."""
        if not self._messages:
            self._messages.append(self._receive())

    def result(self) -> _T:
        """Let the work finish. Return its result, or raise ArmFailed."""
        self.wait()
        if isinstance(self._messages[-1], _Paused):
            # If the process has died meanwhile, receiving says how.
            with contextlib.suppress(BrokenPipeError):
                self._pipe.send(None)
            self._messages.append(self._receive())
        outcome = self._messages.pop()
        if isinstance(outcome, ArmFailed):
            raise outcome
        self._process.join(10)
        return outcome

    def _receive(self) -> Any:
        if not self._pipe.poll(self._timeout_s):
            self._process.kill()
            return ArmFailed("timeout", f"no result in {self._timeout_s:g} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            return _failure_from_exit_code(self._process.exitcode)


def _without_pause(work: Callable[[], _T], pause: Callable[[], None]) -> _T:
    return work()


def run_isolated(work: Callable[[], _T], settings: Settings) -> _T:
    """Return ``work()`` from a new process with cold caches, or raise ArmFailed."""
    with Job(functools.partial(_without_pause, work), settings) as job:
        return job.result()


def _child(
    work: Callable[..., object], settings: Settings, cache: str, pipe: Connection
) -> None:
    # Collections would otherwise walk, and so copy, all that the server imported.
    gc.freeze()
    # The parent reports an interrupt; the child has nothing to add.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    cache = os.path.abspath(settings.kernel_cache or cache)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, "triton")
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
        torch._inductor.config.compile_threads = settings.threads

    def pause() -> None:
        pipe.send(_Paused())
        pipe.recv()

    try:
        pipe.send(work(pause))
    except Exception as error:
        pipe.send(_failure_from_exception(error))
    gc.unfreeze()  # Or Triton's bindings report leaks at exit.


def _failure_from_exception(error: Exception) -> ArmFailed:
    # Dynamo wraps whatever the partitioner raises.
    error = getattr(error, "inner_exception", error)
    if isinstance(error, InvalidStep):
        return ArmFailed("invalid", str(error))
    first_line = str(error).strip().partition("\n")[0]
    detail = f"{type(error).__name__}: {first_line}"
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or (
        "can't allocate memory" in first_line
    ):
        return ArmFailed("oom", detail)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return ArmFailed("failed", f"{detail} ({Path(frame.filename).name}:{frame.lineno})")


def _failure_from_exit_code(code: int | None) -> ArmFailed:
    if code is None or code >= 0:
        return ArmFailed("failed", f"the process exited with code {code}")
    if -code == signal.SIGKILL:
        return ArmFailed("oom", "killed by SIGKILL, most likely for lack of memory")
    return ArmFailed("failed", f"killed by signal {-code}: {signal.strsignal(-code)}")
