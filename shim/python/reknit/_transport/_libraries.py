"""Gloo and NCCL, as far as they differ: how each connects, ends a call, and is aborted."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from reknit import _torch

# All members have just met, so only a fault makes a connection take this long.
CONNECT_TIMEOUT = timedelta(seconds=30)
_UNUSED_TAG = 2**31 - 1
_SPIN_SECONDS, _NAP_SECONDS = 0.002, 0.0001


class Gloo:
    name, device = "Gloo", torch.device("cpu")

    def __init__(self, store: Any, rank: int, size: int, host: str) -> None:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        device = dist.ProcessGroupGloo.create_device("" if interface else host, interface)
        options = _torch.groups.gloo_options(device, CONNECT_TIMEOUT)
        self.backend: Any = dist.ProcessGroupGloo(store, rank, size, options)
        self.rank, self.size = rank, size

    def complete(self, work: Any, timeout: timedelta | None, _is_over: Callable[[], bool]) -> None:
        """A collective has its time-out among its options, and a message takes it here."""
        work.wait(timeout) if timeout else work.wait()

    def abort(self) -> None:
        """Gloo cannot be told to stop, but a receive that times out makes it close every socket."""
        for peer in range(self.size):
            if peer != self.rank:
                with contextlib.suppress(RuntimeError):
                    never_sent = self.backend.recv(
                        [torch.empty(1, device="cpu")], peer, _UNUSED_TAG
                    )
                    never_sent.wait(timedelta(milliseconds=1))


class Nccl:
    name = "NCCL"

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, timeout: timedelta
    ) -> None:
        prepare_nccl()
        # From PyTorch 2.16 on it connects as it is made, when there is nothing to abort yet. With
        # no device it would choose one by its rank in the group.
        is_eager = dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)
        options = _torch.groups.nccl_options(CONNECT_TIMEOUT if is_eager else timeout)
        # A blocking one could not be aborted while a call sets up its connections.
        options.config.blocking = 0
        self.rank, self.size, self.device, self._timeout = rank, size, device, timeout
        self._aborting = threading.Lock()
        with torch.cuda.device(device):
            bound = [device] if is_eager else []
            self.backend: Any = dist.ProcessGroupNCCL(store, rank, size, options, *bound)
        if is_eager:
            self.backend.set_timeout(timeout)

    def connect(self) -> None:
        with torch.cuda.device(self.device):
            self.backend.eager_connect_single_device(self.device)
            # A first call waits until NCCL is ready, and no abort ends that. So this is one.
            self.backend.allreduce([torch.zeros(1, device=self.device)], dist.AllreduceOptions())

    def complete(self, work: Any, _timeout: timedelta | None, is_over: Callable[[], bool]) -> None:
        """Waits on the host. An aborted kernel ends as if it had succeeded, so a wait on the
        stream alone would hand its output to the script."""
        looked, waited = time.monotonic(), 0.0
        while not (is_over() or work.is_completed()):
            # The time in which the job is suspended does not count.
            before, looked = looked, time.monotonic()
            waited += min(looked - before, 1.0)
            if waited > self._timeout.total_seconds():
                raise TimeoutError(f"an NCCL call has not ended within {self._timeout}")
            time.sleep(0 if waited < _SPIN_SECONDS else _NAP_SECONDS)
        if is_over() or int(self.backend.get_error()):
            raise ConnectionError("the NCCL communicator has failed, or was aborted")
        work.wait()

    def abort(self) -> None:
        """Two at once would free the communicator twice."""
        with self._aborting, contextlib.suppress(RuntimeError), torch.cuda.device(self.device):
            self.backend.abort()


def nccl_warning(version: tuple[int, ...]) -> str | None:
    if version < (2, 26):
        problem = "cannot be aborted safely inside a live process"
    elif (2, 28, 3) <= version[:3] <= (2, 28, 8):
        problem = "is reported to crash when it is aborted"
    else:
        return None
    return (
        f"NCCL {'.'.join(map(str, version))} {problem}, so a fault may cost a restart; "
        "install 2.28.9 or later, or give --plane gloo"
    )


@functools.cache
def prepare_nccl() -> None:
    # PyTorch's watchdog would end the survivors, and its monitor talks to a store that has gone.
    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_DESYNC_DEBUG="0")
    if os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        warnings.warn("TORCH_DISTRIBUTED_DEBUG=DETAIL lets PyTorch end survivors", stacklevel=1)
    # After an error the watchdog sleeps for four of the last, and a destructor waits for it.
    names = ("ENABLE_MONITORING", "DUMP_ON_TIMEOUT", "PROPAGATE_ERROR", "WAIT_TIMEOUT_DUMP_MILSEC")
    for name in names:
        os.environ.setdefault(f"TORCH_NCCL_{name}", "0")
    # NVLS memory is not freed by an abort.
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    nccl: Any = dist.ProcessGroupNCCL
    if warning := nccl_warning(nccl.get_runtime_nccl_version()):
        warnings.warn(warning, stacklevel=1)
