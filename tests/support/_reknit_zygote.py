"""Imports PyTorch once, and forks the tests' Python processes from there.

That import takes longer than most tests' jobs. A job that is started from here has a real runner,
agent, template and workers. But it has no keeper, and its workers skip the freeing of their modules
at exit. Tests of those things are marked `cold`, and REKNIT_TEST_COLD=1 makes all tests so.

The file has the prefix by which the runner knows the frames below a script, and the end of a stack.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time

MODULES = [
    *("torch._dynamo", "numpy.random", "torch.profiler._cupti_monitor"),
    *(f"torch.distributed.{it}" for it in ("checkpoint", "fsdp", "pipelining", "run")),
    "torch.distributed.tensor.parallel",
]
LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.getenv.restype = ctypes.c_void_p
PR_SET_PDEATHSIG = 1
_asking = threading.Lock()


@functools.cache
def _zygote():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {**os.environ, "OMP_NUM_THREADS": "1", "TEST_MARK": "-" * 32}
    with theirs:
        return ours, subprocess.Popen([sys.executable, "-u", __file__], stdin=theirs, env=env)


def _ask(request, fds=()):
    with _asking:
        socket.send_fds(_zygote()[0], [json.dumps(request).encode()], fds)
        return json.loads(_zygote()[0].recv(64))


class Process:
    """What the tests use of `subprocess.Popen`, for `reknit run` or for a Python program."""

    def __init__(self, command, cwd, env, stdin, stdout, stderr):
        request = {"command": command, "cwd": str(cwd), "env": env}
        self.pid = _ask(request, [file.fileno() for file in (stdin, stdout, stderr)])
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask({"poll": self.pid})
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def serve(tests):
    """Returns in each child."""
    codes = {}
    while (received := socket.recv_fds(tests, 1 << 20, 3))[0]:
        request, stdio = json.loads(received[0]), received[1]
        if pid := request.get("poll"):
            if pid not in codes and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                codes[pid] = os.waitstatus_to_exitcode(ended[1])
            answer = codes.get(pid)
        elif (answer := os.fork()) == 0:
            tests.detach()
            take(stdio)
            return request
        else:
            codes.pop(answer, None)
        for fd in stdio:
            os.close(fd)
        tests.send(json.dumps(answer).encode())
    os._exit(0)


def take(stdio):
    for target, fd in enumerate(stdio):
        os.dup2(fd, target)
        os.close(fd)


def start(command, cwd, env):
    os.chdir(cwd)
    # The harness finds processes by /proc/PID/environ, which shows the memory from their start.
    ctypes.memmove(LIBC.getenv(b"TEST_MARK"), env["TEST_MARK"].encode(), 32)
    os.environ.clear()
    os.environ.update(env)
    sys.modules["tempfile"].tempdir = None
    if command[0] == sys.executable:
        run_python(command[1:])
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path := os.path.join(env["TMPDIR"], "template"))
    listener.listen()
    if os.fork():
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.execvpe(command[0], command, {**env, "REKNIT_TEST_TEMPLATE": path})
    os.setsid()
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    run_python(await_runner(listener))


def await_runner(listener):
    """The other side is agent/node/src/runner/preloaded.rs. Gives the template's arguments."""
    # A test may signal all of a job's processes.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with listener, listener.accept()[0] as runner, runner.makefile() as lines:
        take(socket.recv_fds(runner, 1, 3)[1])
        args, changes = json.loads(lines.readline())
        runner.sendall(str(os.getpid()).encode())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for key, value in changes.items():
        os.environ.pop(key, None)
        os.environ.update({} if value is None else {key: value})
    # The runner may have been started by way of `ip netns exec` or `unshare`.
    cwd = os.getcwd()
    for kind in ("net", "uts", "mnt"):
        with open(theirs := f"/proc/{os.getppid()}/ns/{kind}") as namespace:
            if not os.path.samefile(theirs, f"/proc/self/ns/{kind}"):
                assert LIBC.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    os.chdir(cwd)
    return args


def run_python(args):
    """Does what `python ARGS` would, and ends the process."""
    sys.orig_argv, sys.argv = [sys.executable, *args], args[args[0] == "-u" :]
    sys.path[0] = os.path.dirname(sys.argv[0])
    sys.modules["torch"].default_generator.seed()
    code = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if not isinstance(code := end.code or 0, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    gc.disable()
    for module in MODULES:
        with contextlib.suppress(ModuleNotFoundError):  # The oldest PyTorch lacks some.
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    start(**serve(socket.socket(fileno=0)))
