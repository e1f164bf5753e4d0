"""Runs the command line in a process that is killed just before a write."""

import multiprocessing
import os
import re
import signal
import sys

_WRITES = {"os.mkdir": 2, "os.remove": 1, "os.rmdir": 1, "os.rename": 2, "open": None}  # where `dir_fd` is
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["gen_ensemble.cli.main", "gen_ensemble.deploy.releases.publish", __name__])


def _run(arguments, folder, wanted, spared, report):
    from gen_ensemble.cli.main import run

    def hook(event, details):
        if event not in _WRITES or isinstance(details[0], int):
            return
        if event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR):
            return
        base = -1 if event == "open" else details[_WRITES[event]]
        path = os.path.join(os.readlink(f"/proc/self/fd/{base}") if base >= 0 else "", details[0])
        write = f"{event} {path.removeprefix(folder)}"
        if path.startswith(folder) and write not in spared and re.search(wanted, write):
            report.send(write)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    run(arguments)


def kills(folder, wanted, *arguments):
    """Runs it until it ends, each time up to a new write below `folder` that matches `wanted`. Yields those."""
    spared = set()
    while True:
        reader, writer = _context.Pipe(duplex=False)
        process = _context.Process(target=_run, args=(list(map(str, arguments)), str(folder), wanted, spared, writer))
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            assert process.exitcode == 0
            return
        spared.add(write := reader.recv())
        yield write
