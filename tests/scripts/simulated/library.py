"""A collective library that fails as NCCL does. Gloo carries its bytes.

Each call runs later, on the communicator's thread. One whose peer is gone never ends by itself. An
abort ends every call as if it had succeeded, and leaves garbage in its outputs.

A file in the working directory brings a fault about, once, in the first call that finds it:
`sim-error-SEAT` an error, `sim-hang-SEAT` a kernel that never ends, `sim-garbage-SEAT` garbage and
an error that only a check would find, `sim-large-garbage-SEAT` the same in a call of over 1 MB,
`sim-full-SEAT` a pair that lacks memory, and `sim-slow-SEAT` one that takes the seconds it names.
"""

import contextlib
import os
import queue
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from .device import machine

NAP = 0.0002


def take(fault):
    note = Path(f"sim-{fault}-{os.environ['RANK']}")
    with contextlib.suppress(FileNotFoundError):
        text = note.read_text()
        note.unlink()
        return text or "yes"


def on_host(value):
    if isinstance(value, list):
        return list(map(on_host, value))
    if isinstance(value, torch.Tensor):
        assert not value.is_cpu and value.is_contiguous(), "it takes flat tensors on a device"
        return torch.ops.sim.on_host(value.detach())
    return value


def leaves(tensors):
    return [it for part in tensors for it in leaves(part)] if type(tensors) is list else [tensors]


class Work:
    def __init__(self):
        self.number, self.has_ended, self._looks = machine.begin_call(), False, 0

    def wait(self):
        machine.stream_waits_for(self.number)

    def is_completed(self):
        """Asking again and again is a wait."""
        if not self.has_ended and threading.current_thread() is threading.main_thread():
            self._looks = self._looks + 1 if Work.last is self else 0
            if self._looks == 2:
                machine.host_waits()
        Work.last = self
        return self.has_ended

    last = None


class Unabortable:
    def __init__(self, store, rank, size):
        time.sleep(float(take("slow") or 0))
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=30)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options)
        if size == 2 and take("full"):
            raise torch.OutOfMemoryError("out of memory")
        self._rank, self._size, self._error = rank, size, 0
        self._calls, self._aborted, self._lock = queue.Queue(), threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def get_error(self):
        return self._error

    def _submit(self, outputs, inputs, run):
        with self._lock:
            if self._aborted.is_set():
                raise dist.DistBackendError("the communicator was aborted")
            self._calls.put((work := Work(), on_host(outputs), on_host(inputs), run))
        return work

    def _serve(self):
        while call := self._calls.get():
            self._run(*call)
            del call

    def _run(self, work, outputs, inputs, run):
        time.sleep(NAP)
        while not (machine.may_run(work.number) or self._aborted.is_set()):
            time.sleep(NAP)
        self._error |= bool(take("error"))
        is_sound = not (self._error or take("hang") or self._aborted.is_set())
        try:
            if is_sound:
                run(outputs, inputs).wait()
        except RuntimeError:
            # Only some of NCCL's transports notice that a peer has gone.
            self._error, is_sound = work.number % 2, False
        if not is_sound:
            self._aborted.wait()
        elif take("garbage") or (
            sum(it.nbytes for it in leaves(outputs)) > 1e6 and take("large-garbage")
        ):
            self._error, is_sound = 1, False
        for output in leaves(outputs) if not is_sound else ():
            output.view(torch.uint8).fill_(0x7F if work.number % 2 else 0xFF)
        work.has_ended = True
        machine.end_call(work.number)

    def _reduce(self, name, outputs, inputs, options, total=lambda outputs, _: outputs[0]):
        is_mean = options.reduceOp == dist.ReduceOp.AVG
        options.reduceOp = dist.ReduceOp.SUM if is_mean else options.reduceOp

        def run(outputs, inputs):
            whole = total(outputs, inputs)
            (work := getattr(self._gloo, name)([whole], options)).wait()
            if is_mean:
                whole.div_(self._size, rounding_mode=None if whole.is_floating_point() else "trunc")
            if inputs:
                outputs[0].copy_(whole.view(self._size, len(outputs[0]))[self._rank])
            return work

        return self._submit(outputs, inputs, run)

    def allreduce(self, tensors, options):
        return self._reduce("allreduce", tensors, [], options)

    def reduce(self, tensors, options):
        return self._reduce("reduce", tensors, [], options)

    def reduce_scatter_single(self, output, input, given):
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = given.reduceOp, given.timeout
        return self._reduce("allreduce", [output], [input], options, lambda _, its: its[0].clone())

    def broadcast(self, tensors, options):
        written = [] if options.rootRank == self._rank else tensors
        return self._submit(written, tensors, lambda _, its: self._gloo.broadcast(its, options))

    def all_gather_single(self, output, input, options):
        def run(output, input):
            parts = list(output.view(self._size, len(input)))
            return self._gloo.allgather([parts], [input.clone()], options)

        return self._submit(output, input, run)

    def gather(self, outputs, inputs, options):
        return self._submit(outputs, inputs, lambda *both: self._gloo.gather(*both, options))

    def scatter(self, outputs, inputs, options):
        return self._submit(outputs, inputs, lambda *both: self._gloo.scatter(*both, options))

    def alltoall_base(self, output, input, *rest):
        return self._submit(output, input, lambda *both: self._gloo.alltoall_base(*both, *rest))

    def send(self, tensors, peer, _tag):
        return self._submit([], tensors, lambda _, its: Patient(self._gloo.send(its, peer, 0)))

    def recv(self, tensors, peer, _tag):
        return self._submit(tensors, [], lambda its, _: Patient(self._gloo.recv(its, peer, 0)))


class Patient:
    """A message would time out as soon as a connection does."""

    def __init__(self, work):
        self.wait = lambda: work.wait(timedelta(hours=1))


class Communicator(Unabortable):
    def abort(self):
        with self._lock:
            self._aborted.set()
            self._calls.put(None)
        for peer in set(range(self._size)) - {self._rank}:
            # Gloo closes its sockets when a receive times out.
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))
        self._thread.join()


def create(store, rank, size, _timeout):
    return (Unabortable if Path("sim-unabortable").exists() else Communicator)(store, rank, size)
