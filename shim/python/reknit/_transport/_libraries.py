"""The collective libraries, as far as they differ: how each connects, fails, and is aborted."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from reknit import _torch
from reknit._basics import _devices
from reknit._basics._call import Members

# All members have just met, so only a fault makes a connection between hosts take this long.
CONNECT_TIMEOUT = timedelta(seconds=30)
# A device's library may search a large cluster's topology first.
_START_TIMEOUT = timedelta(minutes=10)
_UNUSED_TAG = 2**31 - 1


class Place(NamedTuple):
    """Where a worker stands in a communicator that is being built."""

    store: Any
    rank: int
    members: Members
    device: torch.device
    host: str


class Library:
    """One communicator."""

    name: str
    backend: Any
    # Its calls are kernels, which an abort ends as if they had succeeded.
    is_on_stream = True
    can_abort = True

    def __init__(self, place: Place) -> None:
        self.rank, self.size, self.device = place.rank, len(place.members.seats), place.device
        self._aborting = threading.Lock()

    @staticmethod
    def device_key(device: torch.device) -> str | None:
        """It refuses a group in which two ranks give the same."""
        return _devices.identity(device)

    def connect(self, is_aborted: Callable[[], bool]) -> None:
        """The part of its start that an abort may end."""

    def has_failed(self) -> bool:
        return bool(_torch.groups.error_of(self.backend))

    def abort(self) -> None:
        """Two at once would free the communicator twice."""
        with self._aborting, contextlib.suppress(RuntimeError), _devices.using(self.device):
            self._abort()

    def _abort(self) -> None:
        self.backend.abort()


class Gloo(Library):
    name, is_on_stream = "Gloo", False

    def __init__(self, place: Place) -> None:
        super().__init__(place._replace(device=_devices.HOST))
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        device = dist.ProcessGroupGloo.create_device("" if interface else place.host, interface)
        options = _torch.groups.gloo_options(device, CONNECT_TIMEOUT)
        self.backend = dist.ProcessGroupGloo(place.store, self.rank, self.size, options)
        self.closed_at = math.inf

    @staticmethod
    def device_key(device: torch.device) -> None:
        return None

    def has_failed(self) -> bool:
        return False  # Its calls raise.

    def abort(self) -> None:
        """Gloo cannot be told to stop, but a receive that times out makes it close every socket."""
        for peer in range(self.size):
            if peer != self.rank:
                with contextlib.suppress(RuntimeError):
                    never_sent = self.backend.recv(
                        [torch.empty(1, device="cpu")], peer, _UNUSED_TAG
                    )
                    never_sent.wait(timedelta(milliseconds=1))
        self.closed_at = min(self.closed_at, time.monotonic())


class Nccl(Library):
    """RCCL too, which PyTorch gives the same name."""

    name = "NCCL"

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        version = prepare_nccl()
        self._place, timeout = place, place.members.timeout
        place.store.set_timeout(_START_TIMEOUT)
        # From PyTorch 2.16 on it connects as it is made, unless it is one that can be revoked.
        is_eager = dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)
        options = _torch.groups.nccl_options(timeout, place.members.options)
        # A blocking one could not be aborted while a call sets up its connections.
        options.config.blocking = 0
        # Revoking ends the kernels and frees nothing, so it is safe under a call that is running.
        self._revokes = is_eager and version >= (2, 28, 9)
        if self._revokes:
            options.enable_reconfigure = True
        # With no device it would choose one by its rank in the group.
        bound = [self.device] if is_eager else []
        self.backend = dist.ProcessGroupNCCL(place.store, self.rank, self.size, options, *bound)

    @staticmethod
    def device_key(device: torch.device) -> str | None:
        if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
            return None
        return f"{os.environ.get('NCCL_HOSTID')} {_devices.identity(device)}"

    def connect(self, is_aborted: Callable[[], bool]) -> None:
        if not self._revokes:
            self.backend.eager_connect_single_device(self.device)
            return
        store, keys = self._place.store, [f"handle {rank}" for rank in range(self.size)]
        store.set(keys[self.rank], self.backend.get_reconfigure_handle())
        while not store.check(keys):
            if is_aborted():
                raise ConnectionError("it was aborted as it connected")
            time.sleep(0.002)
        handles = [handle.decode() for handle in store.multi_get(keys)]
        _torch.groups.configure(self.backend, handles, _START_TIMEOUT)


class Registered(Library):
    """Whatever PyTorch has for another accelerator, such as HCCL or XCCL."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        name, members = _torch.groups.library_of(place.device.type) or "", place.members
        place.store.set_timeout(_START_TIMEOUT)
        self.name = name.upper()
        self.backend = _torch.groups.make_backend(
            name, place.store, self.rank, self.size, members.timeout, members.options
        )
        self._own_abort = _torch.groups.own_abort(self.backend)
        self.can_abort = self._own_abort is not None

    def _abort(self) -> None:
        if self._own_abort:
            self._own_abort()


@functools.cache
def for_device(kind: str) -> type[Library] | None:
    name = _torch.groups.library_of(kind)
    if name in (None, "gloo", "reknit") or not dist.is_backend_available(str(name)):
        return None
    return Nccl if name == "nccl" else Registered


def stock_backend() -> str | None:
    """For a job without a runner: Gloo with the accelerator's library, if there is one."""
    kind = _devices.default_type()
    return f"cpu:gloo,{kind}:{_torch.groups.library_of(kind)}" if for_device(kind) else None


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
def prepare_nccl() -> tuple[int, ...]:
    """Gives its version."""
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
    if warning := nccl_warning(version := tuple(nccl.get_runtime_nccl_version())):
        warnings.warn(warning, stacklevel=1)
    return version
