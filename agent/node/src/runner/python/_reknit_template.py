"""The template: imports what the script will need, and then forks workers on request.

Its standard input is a socket to the runner, with one JSON object in each message. Workers tell it
through a pipe what else they import, so that the next worker finds that done too.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import importlib.util
import json
import os
import select
import signal
import socket
import sys
import threading
from typing import Any, NoReturn

import _reknit_scan
from _reknit_preload import HEAVY, Preloader, Tainted, package_of, tell_the_rank
from _reknit_scan import Import, Scan
from _reknit_start import Call, run

# Workers are left to finish their own imports before the template repeats them.
QUIET_SECONDS = 1.0
# How often the template starts over without an import, before it gives up importing.
MAX_BANS = 8
MAX_REQUEST = 1 << 20
_MEMORY = "REKNIT_TEMPLATE_MEMORY"
_OWN = "REKNIT_TEMPLATE_OWN"
_PR_SET_PDEATHSIG = 1


class Informer:
    """Sits first on a worker's ``sys.meta_path``, and tells the template of each new import."""

    def __init__(self, pipe: int, packages: frozenset[str]) -> None:
        self.pipe, self.packages = pipe, packages
        self.identity = os.fstat(pipe).st_ino
        self.environment = dict(os.environ)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if package_of(name) not in self.packages:
            return
        now = dict(os.environ)
        changed = {key for key, _ in now.items() ^ self.environment.items()}
        self.environment = now
        # The script may have closed the pipe, and its number may be some file's by now.
        with contextlib.suppress(OSError):
            if os.fstat(self.pipe).st_ino == self.identity:
                os.write(self.pipe, json.dumps([name, *changed]).encode() + b"\n")


class Template:
    def __init__(self) -> None:
        self.command, self.environment = sys.orig_argv, dict(os.environ)
        self.call = Call.from_argv()
        self.runner = socket.socket(fileno=0)
        own = set(os.environ.pop(_OWN).split(","))
        # What must outlast a fresh start of this process.
        self.memory: dict[str, Any] = json.loads(os.environ.pop(_MEMORY, "{}")) or {
            "banned": [],
            "remark": None,
            "ready": False,
            "store": 0,
            "pipe": os.pipe2(os.O_NONBLOCK),
        }
        self.heard, self.told = self.memory["pipe"]
        self.unread = b""
        # The way to a process that is forked already, and waits to become the next worker.
        self.standby: socket.socket | None = None
        self.to_learn: dict[str, None] = {}
        self.call.take_place()
        path = list(sys.path)
        scan = self.scan()
        # The adapter that the script could have, and lacks.
        self.adapter = None if scan.has_job else next(iter(scan.trainers), None)
        if self.adapter and self.call.adapter in (self.adapter, "auto"):
            self.adapter, scan.has_job = None, True
            scan.late.append(Import("reknit._adapters"))
        self.preloader = Preloader(scan, own, self.memory["banned"])
        # The folders that the script will add again by itself.
        self.scanned_path = [entry for entry in sys.path if entry not in path]

    def scan(self) -> Scan:
        program = self.call.program
        main = _reknit_scan.locate(program, self.call.module)
        if self.call.module and (
            program[:1] in ("", ".") or not importlib.util.find_spec(package_of(program))
        ):
            self.send(
                refused=f"there is no module `{program}` for {sys.executable}; check its name"
            )
            sys.exit()
        # An installed module is not read, but what its workers import is still learned.
        return _reknit_scan.scan(*main) if main else Scan()

    def send(self, **news: object) -> None:
        self.runner.send(json.dumps(news).encode())

    def prepare(self) -> None:
        scan = self.preloader.scan
        warm = self.call.warm and len(self.memory["banned"]) < MAX_BANS
        if warm:
            gc.disable()
            self.preloader.load()
            # The collector would touch every object, and so copy every page in every worker.
            gc.freeze()
            gc.enable()
        has_torch = "torch" in sys.modules
        remark = self.memory["remark"] or (scan.obstacle if warm and not has_torch else None)
        if not self.memory["ready"]:
            self.memory["ready"] = True
            ready = {
                "has_job": scan.has_job,
                "adapter": self.adapter,
                "warm": (warm and scan.volatile is not None) or bool(self.preloader.packages),
                "has_torch": has_torch,
                "remark": remark
                and f"workers do some imports themselves, and start slower: {remark}",
            }
            self.send(ready=ready)

    def start_over(self, tainted: Tainted) -> NoReturn:
        """An import cannot be undone, so the process is replaced, with its pid and socket."""
        self.memory["banned"].append(tainted.module)
        self.memory["remark"] = self.memory["remark"] or str(tainted)
        os.execve(
            sys.executable, self.command, {**self.environment, _MEMORY: json.dumps(self.memory)}
        )

    def serve(self) -> Call:
        """Returns only in a new worker."""
        # A scheduler may signal every process of the job, and workers need the store to save.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        wait: float | None = None
        while True:
            ready, _, _ = select.select([self.runner, self.heard], [], [], wait)
            if self.runner in ready:
                message, fds, _, _ = socket.recv_fds(self.runner, MAX_REQUEST, 3)
                if not message:
                    os._exit(0)
                request = json.loads(message)
                if "store" in request:
                    self.host_store(fds[0])
                elif not self.hand_over(request["worker"], message, fds):
                    if call := self.fork(fds):
                        return call
                    if not self.hand_over(request["worker"], message, fds):
                        self.send(forked={"worker": request["worker"], "pid": 0})
                for fd in fds:
                    os.close(fd)
                wait = QUIET_SECONDS
            elif ready:
                self.listen()
                wait = QUIET_SECONDS
            elif self.to_learn:
                module = next(iter(self.to_learn))
                del self.to_learn[module]
                if module not in sys.modules:
                    self.dismiss_standby()
                    self.preloader.load_late(Import(module))
                wait = 0
            else:
                gc.freeze()
                wait = None
                # Only a joiner would use it, since a restart first ends all but the template.
                if self.preloader.scan.has_job and not self.standby and (call := self.fork([])):
                    return call

    def listen(self) -> None:
        *lines, self.unread = (self.unread + os.read(self.heard, 1 << 16)).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError):
                module, *changed = json.loads(line)
                self.preloader.may_change(changed)
                self.to_learn[module] = None

    def fork(self, unwanted: list[int]) -> Call | None:
        """Makes a standby, and returns in it once it is a worker.

        It forks twice, so that the worker is the runner's child.
        """
        runner = os.getppid()
        self.standby, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            try:
                middle = os.fork()
            except OSError:
                return None
            if middle:
                os.waitpid(middle, 0)
                return None
            self.dismiss_standby()
            try:
                for fd in unwanted:
                    os.close(fd)
                os.setsid()
                if pid := os.fork():
                    os.setpgid(pid, pid)
                    os._exit(0)
                message, fds, _, _ = socket.recv_fds(theirs, MAX_REQUEST, 3)
                theirs.send(str(os.getpid()).encode(), socket.MSG_NOSIGNAL)
                # It runs only once the runner knows of it, and never if the template dies first.
                if not theirs.recv(1):
                    os._exit(1)
            except OSError:
                os._exit(1)
        die_with(runner)
        return self.become_worker(json.loads(message), fds)

    def hand_over(self, worker: int, message: bytes, fds: list[int]) -> bool:
        """False if there is no standby, or if it has died."""
        standby, self.standby = self.standby, None
        if standby is None:
            return False
        with standby:
            try:
                socket.send_fds(standby, [message], fds, socket.MSG_NOSIGNAL)
                pid = int(standby.recv(32))
            except (OSError, ValueError):
                return False
            self.send(forked={"worker": worker, "pid": pid})
            with contextlib.suppress(OSError):
                standby.send(b".", socket.MSG_NOSIGNAL)
        return True

    def dismiss_standby(self) -> None:
        if self.standby:
            self.standby.close()
        self.standby = None

    def become_worker(self, request: dict[str, Any], stdio: list[int]) -> Call:
        self.runner.detach()
        os.close(self.heard)
        os.set_inheritable(self.told, False)
        for target, fd in enumerate(stdio):
            os.dup2(fd, target)
            os.close(fd)
        stdin = open(0, encoding=sys.stdin.encoding, errors=sys.stdin.errors, closefd=False)  # noqa: SIM115
        sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]
        # The script makes its own presets again, and must not find them made.
        for key, before in self.preloader.presets.items():
            os.environ.pop(key, None)
            os.environ.update({} if before is None else {key: before})
        os.environ.update(request["variables"])
        tell_the_rank()
        # Older Pythons keep the parent's number for the main thread.
        vars(threading.main_thread())["_native_id"] = threading.get_native_id()
        # Python's own generator is seeded anew by every fork.
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        # Extensions that count their objects at exit would report the frozen ones as leaks.
        atexit.register(gc.unfreeze)
        sys.meta_path.insert(0, Informer(self.told, HEAVY | self.preloader.packages))
        sys.path[:] = [entry for entry in sys.path if entry not in self.scanned_path]
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        args = list(self.call.args)
        for at, arg in request["args"]:
            args[at] = arg
        return self.call._replace(args=args)

    def host_store(self, listener: int) -> None:
        """Serves the store in which plain PyTorch workers meet, as torchrun's agent does."""
        if last := self.memory["store"]:
            os.kill(last, signal.SIGKILL)
            os.waitpid(last, 0)
        template = os.getpid()
        self.memory["store"] = os.fork()
        if self.memory["store"]:
            return
        try:
            self.runner.close()
            self.dismiss_standby()
            die_with(template)
            # A job on the reknit backend never comes, and need not pay for a server.
            select.select([listener], [], [])
            host, port = socket.socket(fileno=os.dup(listener)).getsockname()[:2]
            server = sys.modules["torch"].distributed.TCPStore(
                host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
            )
            while server:
                signal.pause()
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)


def die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def main() -> None:
    template = Template()
    try:
        template.prepare()
        call = template.serve()
    except Tainted as tainted:
        template.start_over(tainted)
    run(call)


if __name__ == "__main__":
    main()
