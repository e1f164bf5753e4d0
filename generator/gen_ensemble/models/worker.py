"""Runs a model in a forked process, so that it can neither crash the build nor change the build's copy of it."""

from __future__ import annotations

import faulthandler
import gc
import os
import pickle
import resource
import signal
import socket
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar, cast

from gen_ensemble.errors import Error

Result = TypeVar("Result")

# A call holds a few dozen rows at most, so one that takes this long is stuck.
_TIMEOUT_SECONDS = 300


class Failed(Exception):
    """The model raised an exception, or gave nothing for each row."""


class ModelCrashed(Failed):
    """The model's library ended or hung its process, as it would a server's."""


class Worker(Generic[Result]):
    """Calls `job` in a child process. The first call forks it, and so does the first after a crash or `stop`.

    The job sees this process's memory as it was at the fork. It must not need a thread pool, since threads are not
    copied to a child.
    """

    def __init__(self, job: Callable[..., Result]) -> None:
        self._job = job
        self._child: tuple[socket.socket, Callable[[], int | None]] | None = None

    def __call__(self, *arguments: object) -> Result:
        connection, _ = self._child or self._start()
        try:
            _send(connection, arguments)
            failure, result = _receive(connection)
        except TimeoutError:
            self.stop()
            raise ModelCrashed(f"it gave no answer in {_TIMEOUT_SECONDS} seconds") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ModelCrashed(f"its library crashed ({_describe(self.stop())})") from None
        if failure is not None:
            raise Failed(failure)
        return cast(Result, result)

    def stop(self) -> int | None:
        """End the child, if there is one, and return its exit code."""
        if self._child is None:
            return None
        connection, kill_child = self._child
        self._child = None
        exit_code = kill_child()
        connection.close()
        return exit_code

    def _start(self) -> tuple[socket.socket, Callable[[], int | None]]:
        parent_end, child_end = socket.socketpair()
        parent_end.settimeout(_TIMEOUT_SECONDS)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the job does not use
                pid = os.fork()
        except OSError as error:
            raise Error(f"cannot start a process to try the model in: {error}", "Free some memory.") from error
        if pid == 0:
            _serve(self._job, child_end)
        child_end.close()
        self._child = (parent_end, weakref.finalize(self, _end, pid))
        return self._child


def _send(connection: socket.socket, message: object) -> None:
    """The message is streamed, since a model's scores for a whole catalogue are too large to copy several times."""
    with connection.makefile("wb") as stream:
        pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return pickle.load(stream)


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _describe(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return str(signal.strsignal(-exit_code)).lower()
    return f"exit status {exit_code}"


def _serve(job: Callable[..., Any], connection: socket.socket) -> NoReturn:
    """Answer calls until the parent goes away."""
    try:
        _detach(connection.fileno())
        reply: tuple[str | None, Any]
        while True:
            arguments = _receive(connection)
            try:
                reply = (None, job(*arguments))
            except Exception as error:  # from the user's model
                reply = (str(error).strip() or repr(error), None)
            _send(connection, reply)
    finally:
        os._exit(1)


def _detach(kept_descriptor: int) -> None:
    """Let go of the parent's locks, sockets and terminal, and make a crash leave nothing behind."""
    # Collecting the parent's garbage would run its finalizers, which delete its temporary folders.
    gc.freeze()
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        # They are replaced rather than closed, so that no number is reused under an object that still holds it.
        if descriptor != kept_descriptor:
            os.dup2(null, descriptor)
