"""Child processes that end with their parent, and workers for work that may have to be stopped.

A child that outlived its parent would keep the GPU and the folder's lock. A thread cannot be killed at all.
"""

import atexit
import ctypes
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from sys3.errors import UserError

_PR_SET_PDEATHSIG = 1


def _die_with_parent(by: signal.Signals = signal.SIGTERM) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)


def die_with_launcher() -> None:
    """Call in a worker of `accelerate launch`. A kill of the launcher does not reach the worker's own session."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _die_with_parent(signal.SIGKILL)


def start_child(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, preexec_fn=_die_with_parent, **options)


def run_children(commands: Sequence[tuple[list[str], dict[str, str]]], to_stdout: bool = False) -> None:
    """Runs the commands side by side, each with its further environment. One that fails ends this process too."""
    children = [
        start_child(command, env=os.environ | env, stdout=None if to_stdout else 2)
        for command, env in commands
    ]
    for status in [child.wait() for child in children]:
        if status < 0:
            raise UserError(
                f"the stage was ended by {signal.Signals(-status).name}, as when the machine runs out of memory. "
                "Run the same command again to continue."
            )
        if status:
            raise SystemExit(status)


READY = "ready"


def run_worker(descriptor: str, main: str, *arguments: str) -> None:
    """The start of a worker process."""

    def end_with_parent() -> None:
        os.read(0, 1)  # returns only when the parent's end of the pipe closes
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with Connection(int(descriptor)) as parent, suppress(EOFError):
        pkgutil.resolve_name(main)(parent, *arguments)


class _Worker:
    def __init__(self, *arguments: str) -> None:
        self.pipe, childs_end = Pipe()
        self._main, self._is_ready = arguments[0], False
        program = f"import sys, {__name__} as workers; workers.run_worker(*sys.argv[1:])"
        with childs_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(childs_end.fileno()), *arguments],
                stdin=subprocess.PIPE,
                stdout=2,  # what a worker prints must stay out of a command's output
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[childs_end.fileno()],
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        try:
            self._is_ready = self._is_ready or self.pipe.recv() == READY
        except EOFError:
            raise UserError(
                f"the worker process {self._main} did not start. Its own error is above."
            ) from None

    def kill(self) -> None:
        """Also kills the processes that the worker started."""
        with self._process, self.pipe, suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


class WorkerPool:
    """Up to `size` processes, started when needed and then kept. Any thread may ask.

    Each process runs the function that `main` names as module:function, with a `Connection` and `arguments`.
    That function sends READY once it has loaded, and then sends one reply to each request.
    """

    def __init__(self, main: str, *arguments: str, size: int) -> None:
        self._arguments, self._size = (main, *arguments), size
        self._forget_workers()
        os.register_at_fork(after_in_child=self._forget_workers)
        atexit.register(self._kill_idle_workers)

    def _forget_workers(self) -> None:
        self._idle: list[_Worker] = []
        self._slots = threading.Semaphore(self._size)

    def _kill_idle_workers(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    def ask(self, request: Any, timeout: float | None = None) -> Any:
        """Raises TimeoutError if the reply is late, and EOFError or OSError if the worker ends.

        The timeout starts once the worker has loaded. If it cannot load, that is a UserError.
        """
        with self._slots:
            try:
                worker = self._idle.pop()
            except IndexError:
                worker = _Worker(*self._arguments)
            try:
                worker.wait_until_ready()
                worker.pipe.send(request)
                if not worker.pipe.poll(timeout):
                    raise TimeoutError
                reply = worker.pipe.recv()
            except BaseException:
                worker.kill()  # after an interrupt too, or its late reply would answer the next request
                raise
            self._idle.append(worker)
            return reply
