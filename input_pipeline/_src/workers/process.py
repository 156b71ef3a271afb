"""One worker process, as its reader sees it."""

import contextlib
import json
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Hashable
from multiprocessing.connection import Connection

from .arena import Arena
from .messages import CloseBundles, Report, Request
from .submission import Submission

_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__package__}.worker import serve; serve(*map(int, sys.argv[2:]))"
)
# A worker uses one core, and never an accelerator.
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
}


class WorkerProcess:
    """Starts a worker. On Linux, it is killed when the thread that started it ends."""

    def __init__(self, arena: Arena, send_timeout_s: float) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # A worker that has been stopped must not block the reader for ever.
            timeout = struct.pack("ll", int(min(send_timeout_s, 10**9)) + 1, 0)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
            descriptors = [theirs.fileno(), arena.descriptor]
            arguments = [json.dumps(list(map(str, sys.path))), *descriptors, os.getpid()]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | _VARIABLES,
                start_new_session=True,  # A signal to the job is for the trainer alone.
            )
            self.connection = Connection(ours.detach())
        self.pid = self._process.pid
        self.started_at = time.monotonic()
        self.progressed_at = self.started_at  # when it last answered, read bytes or was idle
        self.is_ready = False  # whether it has loaded a source, and so takes jobs
        self.running: dict[int, Submission] = {}  # by the numbers of their requests
        self.open_keys: set[Hashable] = set()  # the ids of bundles, and see `placement.home_key`
        self.buffered_bytes = 0
        self.oldest_read: str | None = None

    def send(self, message: Request | CloseBundles) -> None:
        """Sends a message. If it cannot, it kills the worker, which shows at the next `receive`."""
        try:
            self.connection.send(message)
        except OSError:
            self.kill()

    def receive(self) -> Report | None:
        """Returns the next report, or None if the worker has ended."""
        try:
            report: Report = self.connection.recv()
        except (EOFError, OSError):
            return None
        if report.answer or report.totals.get("bytes"):
            self.progressed_at = time.monotonic()
        self.buffered_bytes = report.buffered_bytes
        self.oldest_read = report.oldest_read
        return report

    def is_silent_for(self, seconds: float) -> bool:
        """Whether it has had work for so long without getting on, and not for want of storage."""
        has_work = bool(self.running) or not self.is_ready
        is_late = time.monotonic() - self.progressed_at > seconds
        return has_work and is_late and self.oldest_read is None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    def end(self) -> str:
        """Kills it if it still runs, and says how it ended."""
        self.kill()
        status = self._process.wait()
        if status < 0:
            return f"was killed by signal {-status}"
        return f"exited with status {status}"

    def close(self) -> None:
        self.end()
        self.connection.close()
