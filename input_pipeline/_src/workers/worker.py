"""One worker process, from both ends of its socket.

It is a fresh interpreter that gets everything by pickle. So it imports neither JAX nor the user's `__main__`, opens
no data, and keeps nothing that a later job depends on.
"""

import contextlib
import fcntl
import io
import json
import logging
import os
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

from ..base import HostMetrics, describe, log, warn_once
from ..tokenizers import TokenizerLoader
from ..windows import EncodedWindow, Job, Window, WindowEncoder

_MAIN = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as w; w.serve(int(sys.argv[2]))"
_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "RAYON")
_VARIABLES = {f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS} | {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
}
# glibc would return a job's arrays to the kernel, and fault them in again for the next.
_VARIABLES |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
_LENGTH = struct.Struct("<Q")


class WorkerLost(Exception):
    """The message says whether it died or hung."""


class WorkerRaised(Exception):
    """The message describes what it raised."""


class Parcel(NamedTuple):
    """A pickled object that a worker loads once, after those that it refers to."""

    number: int
    data: bytes
    needs: Sequence["Parcel"] = ()


class Packer:
    """Pickles encoders. Many sources share a tokenizer, which therefore travels by itself."""

    def __init__(self) -> None:
        self._count, self._tokenizers = 0, dict[TokenizerLoader, Parcel]()

    def parcel_of(self, encoder: WindowEncoder) -> Parcel:
        tokenizer, file = encoder.task.inputs.tokenizer, io.BytesIO()
        if encoder.task.inputs.tokenizes and tokenizer not in self._tokenizers:
            self._tokenizers[tokenizer] = self._numbered(pickle.dumps(tokenizer))
        shared = self._tokenizers.get(tokenizer)

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                return shared.number if shared and value is tokenizer else None

        Pickler(file).dump(encoder)
        return self._numbered(file.getvalue(), *filter(None, [shared]))

    def _numbered(self, data: bytes, *needs: Parcel) -> Parcel:
        self._count += 1
        return Parcel(self._count, data, needs)


class _Reply(NamedTuple):
    made: Any
    error: str
    totals: dict[str, float]
    warnings: list[tuple[str, bool]]  # each with whether it is to be said only once


class Worker:
    """One thread at a time may use it, but any may call `close`."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._timeout_s, self._loaded = 0.0, set[int]()
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _MAIN,
                    json.dumps(list(map(str, sys.path))),
                    str(theirs.fileno()),
                ],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | _VARIABLES,
                start_new_session=True,  # A signal to the job is for the trainer, which may still want batches.
            )

    def set_timeout(self, timeout_s: float) -> None:
        """Python's own timeout would make the socket non-blocking, and take the GIL for every 200 KB."""
        self._timeout_s = timeout_s
        seconds, microseconds = divmod(max(1, int(min(timeout_s, 1e9) * 1e6)), 10**6)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", seconds, microseconds)
            )

    def run(self, parcel: Parcel, job: Job | None, metrics: HostMetrics) -> EncodedWindow | Window:
        """Without a job, it only loads the encoder."""
        new = [each[:2] for each in (*parcel.needs, parcel) if each.number not in self._loaded]
        try:
            message = pickle.dumps((new, parcel.number, job), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            raise WorkerRaised(describe(error)) from None
        try:
            _send(self._socket, message)
            reply: _Reply = pickle.loads(_receive(self._socket))
        except BlockingIOError:
            raise WorkerLost(f"gave no answer for {self._timeout_s:g} s") from None
        except (EOFError, OSError):
            self.close()
            status = self.process.returncode
            raise WorkerLost(
                f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            ) from None
        if reply.error:
            raise WorkerRaised(reply.error)
        self._loaded.update(number for number, _ in new)
        metrics.add(**reply.totals, worker_jobs=job is not None)
        for text, once in reply.warnings:
            warn_once(text) if once else log.warning("%s", text)
        return reply.made

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()  # type: ignore[union-attr]
        self._socket.close()


def _send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(message)))
    connection.sendall(message)


def _receive(connection: socket.socket) -> bytes:
    def exactly(size: int) -> bytes:
        parts = []
        while size:
            parts.append(connection.recv(size, socket.MSG_WAITALL))
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)

    return exactly(*_LENGTH.unpack(exactly(_LENGTH.size)))


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.said: list[tuple[str, bool]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.said.append((record.getMessage(), hasattr(record, "once")))


def serve(descriptor: int) -> None:
    """The worker's whole life."""
    # When the parent dies, its end of this pipe closes and the kernel sends SIGIO. That ends even a worker that hangs.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    os.nice(5)  # The trainer goes first.
    connection, loaded, warnings = socket.socket(fileno=descriptor), dict[int, Any](), _Warnings()
    log.addHandler(warnings)
    log.propagate = False

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return loaded[number]

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            metrics, message = HostMetrics(), _receive(connection)
            try:
                parcels, number, job = pickle.loads(message)
                for each, data in parcels:
                    loaded[each] = Unpickler(io.BytesIO(data)).load()
                warnings.said = []  # The parent has said what there is to say about making a task.
                reply = _Reply(
                    job and loaded[number].run(job, metrics), "", metrics.totals(), warnings.said
                )
            except BaseException as error:  # Rust libraries raise their panics outside `Exception`.
                reply = _Reply(None, describe(error.__cause__ or error), {}, [])
            _send(connection, pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
