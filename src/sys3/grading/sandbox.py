"""Runs a model's program under bubblewrap: no network, none of the user's files, and limits on all it uses."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sys3.config.data import CodeSettings
from sys3.core.progress import warn
from sys3.errors import UserError
from sys3.types import Failure

STARTED = b"started\n"
CLOCK_SECONDS_PER_CPU_SECOND = 3
"""The limit is on CPU time, so that a busy machine fails no program. The clock only ends one that sleeps."""
SCRATCH_BYTES = 64 * 2**20

_NOBODY = "65534"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    # Each thread counts as a process, and would reserve memory of its own.
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"], "1"),
}
_FORKS_AS_FAR_AS_ALLOWED = """\
import os, time
try:
    for _ in range({processes}):
        if not os.fork():
            time.sleep(5)
            os._exit(0)
except OSError:
    print("limited")
"""
_TURN_OFF = "To run the model's programs unconfined, with your own rights, set code.sandbox: none."


def _confinement(bwrap: str) -> list[str]:
    python = {sys.prefix, sys.base_prefix, str(Path(sys.executable).resolve().parent)}
    readable = [word for path in (*_SYSTEM, *sorted(python)) for word in ("--ro-bind-try", path, path)]
    scratch = ["--size", str(SCRATCH_BYTES), "--tmpfs"]
    command = [
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent"),
        *("--proc", "/proc", "--dev", "/dev", *scratch, "/dev/shm", *scratch, "/tmp", *readable),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"),
    ]
    if os.getuid():
        return command
    # Linux applies no process limit to root, even inside a namespace. So the sandbox runs as the user "nobody".
    # An outer sandbox makes Python's folders readable for that user, even if they lie in root's home.
    parents = sorted({str(parent) for path in (*_SYSTEM, *python, bwrap) for parent in Path(path).parents})
    return [
        *(bwrap, "--die-with-parent", *(word for path in (*parents, "/tmp") for word in ("--dir", path))),
        *("--bind", "/proc", "/proc", "--dev", "/dev", *readable, "--ro-bind", bwrap, bwrap),
        *("setpriv", "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", *command),
    ]


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


class Sandbox:
    def __init__(self, settings: CodeSettings) -> None:
        self._settings = settings
        self._command = [
            sys.executable,
            "-sP",  # With -P, no file that the program writes can be imported by the tests.
            "-c",
            Path(__file__).with_name("sandbox_worker.py").read_text(),
        ]
        if settings.sandbox == "none":
            return
        if not (bwrap := shutil.which("bwrap")):
            raise UserError(
                f"the task code needs bubblewrap 0.8 or later: apt-get install bubblewrap. {_TURN_OFF}"
            )
        self._command[:0] = _confinement(bwrap)

    def check(self) -> None:
        """Refuses a sandbox that does not start here, or whose process limit does not hold."""
        if self._settings.sandbox == "none":
            warn("code.sandbox is none, so the model's programs can reach your files and the network.")
            return
        output = self.run(_FORKS_AS_FAR_AS_ALLOWED.format(processes=self._settings.processes))
        if isinstance(output, Failure):
            raise UserError(
                f"{output.reason}. It needs bubblewrap 0.8 or later, and user namespaces, which a container "
                f"or AppArmor may forbid. {_TURN_OFF}"
            )
        if output != "limited\n":
            raise UserError(f"the sandbox cannot limit a program's processes on this machine. {_TURN_OFF}")

    def run(
        self, program: str, stdin: str = "", tests: str = "", tested: Sequence[str] = (), proof: str = ""
    ) -> str | Failure | None:
        """What the program printed, or None if it failed or passed a limit.

        If every test passed, the output ends with `proof` and a verdict. `tested` holds the names that the tests
        must take from the program, even where Python has a builtin of that name.
        """
        settings = self._settings
        job = {"program": program, "stdin": stdin, "tests": tests, "tested": tested, "proof": proof}
        limits = settings.model_dump() | {"file_bytes": SCRATCH_BYTES}
        limit = len(STARTED) + 2 * len(proof) + settings.output_kb * 1024
        try:
            status, output = self._communicate(
                "tests" if tests else "plain", json.dumps(limits | job).encode(), limit
            )
        except OSError as error:
            return Failure(f"the sandbox did not start: {error}")
        startup_errors, started, printed = output.partition(STARTED)
        if not started:
            reason = " ".join(startup_errors.decode(errors="replace").split())[-300:]
            return Failure(f"the sandbox did not start: {reason or f'status {status}'}")
        return printed.decode(errors="replace") if status == 0 and len(output) <= limit else None

    def _communicate(self, kind: str, job: bytes, limit: int) -> tuple[int, bytes]:
        """Like `Popen.communicate`, but it stops reading past `limit` bytes."""
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            subprocess.Popen(
                [*self._command, kind],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=_ENVIRONMENT,
                start_new_session=True,
            ) as process,
        ):
            assert process.stdin and process.stdout
            clock = threading.Timer(CLOCK_SECONDS_PER_CPU_SECOND * self._settings.seconds, _kill, [process])
            clock.start()
            try:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(job)
                output = process.stdout.read(limit + 1)
                if len(output) > limit:
                    _kill(process)
                return process.wait(), output
            finally:
                clock.cancel()
                _kill(process)
