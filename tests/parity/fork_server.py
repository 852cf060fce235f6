"""Starts a container's Python command in a fork of one process, which has imported Airflow already.

An interpreter needs seconds of CPU for those imports, and the suite starts thousands of containers. The fork runs the
command unchanged, and ends as an interpreter does.
"""

import contextlib
import functools
import gc
import importlib.util
import json
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

from airflow_fastpod.devtools.sandbox.processes import die_with_parent
from airflow_fastpod.warm.agent import MODULES, MODULES_OF_3_0


def import_airflow():
    process = importlib.import_module("airflow.sdk.execution_time.supervisor").WatchedSubprocess
    # A task that is stopped has 5 s for its callbacks, which is too little on a busy machine. There is no option.
    process.kill = functools.partialmethod(process.kill, escalation_delay=120)
    for name in (MODULES + MODULES_OF_3_0).split():
        with contextlib.suppress(ImportError):  # each version lacks some
            importlib.import_module(name, "airflow")
    hasattr(sys.modules["airflow"].sdk.task, "python")  # discovers the providers
    gc.freeze()


def accept_and_fork(listener):
    """Return only in a new container's first process, with its request. The client is sent its pid and exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            break
        connection.close()
    listener.close()
    die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with connection, connection.makefile("rw") as client:
        request = json.loads(client.readline())
        if not (pid := os.fork()):
            return request
        print(pid, file=client, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=client, flush=True)
    os._exit(0)


def run(command, env, log):
    os.setsid()
    die_with_parent()
    with Path(log).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(env)
    # A new interpreter looks at sys.path as it is now, and remembers which folders are missing.
    importlib.invalidate_caches()
    importlib.util.find_spec("usercustomize")
    _, flag, program, *sys.argv[1:] = command
    if flag == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    listener = socket.socket(fileno=int(sys.argv[1]))
    import_airflow()
    run(**accept_and_fork(listener))
