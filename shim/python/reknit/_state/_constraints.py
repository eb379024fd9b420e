"""Watches what the script does, and tells the leader which recoveries would change its result.

A job may have scaled in before a script shows that it is not elastic. So no step of such a script
commits below its usual size without the leader's word.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

from torch import nn

from reknit import _torch
from reknit._distributed import _call_rules, _group, _session
from reknit._distributed._session import Session
from reknit._native import Interrupted, UsageError

from . import _codec, _fingerprint

# The frames between a caller and the backend.
_PLUMBING = (
    *(__name__, _session.__name__, _group.__name__, _call_rules.__name__),
    *("torch._dynamo", "torch._compile"),
    *("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"),
    *("typing_extensions", "warnings", "_py_warnings"),
)
# Callers whose results hold at any size. DDP's reducer calls from the backward pass.
_KNOWN = (
    *("reknit.", "torch.autograd", "torch.nn.parallel.distributed", "torch.distributed.utils"),
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed.algorithms.ddp_comm_hooks.default_hooks",
    "torch.distributed.algorithms.ddp_comm_hooks.mixed_precision_hooks",
)
OWN_LOADER = "a DataLoader outside job.steps(data=...) has a place in the data"
_LOADER_WAY_OUT = (
    "give the data to job.steps() as reknit.Batches or reknit.Stream, "
    "or accept other samples with Job(elastic=True)"
)


@functools.cache
def _role_of(module: str | None) -> Literal["plumbing", "known", "unknown"]:
    name = str(module)
    return (
        "plumbing"
        if name.startswith(_PLUMBING)
        else "known"
        if name.startswith(_KNOWN)
        else "unknown"
    )


def _digests_of_buffers(modules: list[nn.Module]) -> list[tuple[str, int]]:
    buffers = [
        (f"{type(module).__name__}.{name}", _fingerprint.flat(buffer))
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
        if _codec.is_tensor(buffer)
    ]
    digests = _fingerprint.digests(buffer for _, buffer in buffers)
    return [(name, digest) for (name, _), digest in zip(buffers, digests, strict=True)]


class Constraints:
    def __init__(self, session: Session | None, is_vouched_for: bool) -> None:
        self._session, self.is_vouched_for = session, is_vouched_for
        self.not_elastic: str | None = None
        self.unrecoverable: str | None = None
        self.cannot_join: str | None = None
        # Why each rank has state of its own, whatever the mesh says.
        self.own_state: str | None = None
        # The level of its snapshots, where some state has no replica.
        self.snapshots: int | None = None
        # False where set-up has made state that is a rank's own.
        self.expects_equal_replicas = True
        # What a checkpoint would lack.
        self.lost_in_a_resume: str | None = None
        self.replicas_differ = self._has_stepped = self.is_a_frameworks = False
        # The optimizer's step makes collectives, as ZeRO's does.
        self.updates_together = False
        # The most ranks that the job has had.
        self._ranks = 0
        self._first_epoch = session.epoch if session else 0
        self._allowed_epoch: int | None = None
        # Where the script is. A try at a step lasts from one edge to the next.
        self.is_in_block = self._is_exempt = False
        self._tries = 0
        self.on_alert: Callable[[str], None] = lambda _: None

    def shared(self) -> list[Any]:
        """What a joiner must know, since it may outlive all who have seen it."""
        return [self.not_elastic, self._ranks, self.replicas_differ]

    def adopt(self, shared: list[Any]) -> None:
        not_elastic, self._ranks, self.replicas_differ = shared
        self.not_elastic = self.not_elastic or not_elastic

    def tell(self) -> None:
        if session := self._session:
            session.link.constrain(
                {
                    "has_stepped": self._has_stepped,
                    "is_a_frameworks": self.is_a_frameworks,
                    "not_elastic": (self.not_elastic, self._ranks) if self.not_elastic else None,
                    "unrecoverable": self.unrecoverable,
                    "cannot_join": self.cannot_join,
                    "replicas_differ": self.replicas_differ,
                    "cannot_abort": session.delegated.cannot_abort,
                    "own_state": (self.own_state, len(session.seats)) if self.own_state else None,
                    "snapshots": self.snapshots,
                }
            )

    def on_epoch(self) -> None:
        ranks = len(self._session.seats) if self._session else 0
        if self.not_elastic and ranks > self._ranks > 0:
            self.on_alert(
                f"the job has grown from {self._ranks} to {ranks} ranks, as --nnodes allows. "
                f"That may change the result, since {self.not_elastic}"
            )
        self._ranks = max(self._ranks, ranks)
        self.tell()

    def note_not_elastic(self, reason: str) -> None:
        if not (self.not_elastic or self.is_vouched_for):
            self.not_elastic = reason
            self.tell()

    def note_replicas_differ(self) -> None:
        self.replicas_differ = True
        self.tell()

    def note_late_state(self, name: str) -> None:
        if not self.lost_in_a_resume:
            self.cannot_join = f"the loop has made a new {name}, which a new worker would lack"
            self.lost_in_a_resume = f"{self.cannot_join}; make it before the loop"
            self.tell()

    @contextlib.contextmanager
    def exempt(self) -> Iterator[None]:
        """For reknit's own reading of data, and for a ``job.run``, which may run at any size."""
        before, self._is_exempt = self._is_exempt, True
        try:
            yield
        finally:
            self._is_exempt = before

    @contextlib.contextmanager
    def watching_buffers(self, modules: list[nn.Module]) -> Iterator[None]:
        """One that shards change, as BatchNorm's do, depends on which shards its rank has.

        That matters only for the first forecast, and while the job is short of ranks.
        """
        session = self._session
        is_settled = self.not_elastic or self.is_vouched_for
        if not session or is_settled or (self._has_stepped and len(session.seats) >= self._ranks):
            yield
            return
        before = set(_digests_of_buffers(modules))
        yield
        for name, _ in (it for it in _digests_of_buffers(modules) if it not in before):
            self.note_not_elastic(f"the buffer {name} changes with each shard")

    def begin_try(self) -> None:
        self._tries += 1

    def on_commit(self) -> None:
        self.is_in_block = False
        if not self._has_stepped:
            self._has_stepped = True
            self.tell()

    def hold_back_if_too_few(self) -> None:
        """Raises `Interrupted` if the job is to wait for a repair instead."""
        session = self._session
        if not (session and self.not_elastic) or self._allowed_epoch == session.epoch:
            return
        if (ranks := len(session.seats)) < self._ranks:
            if not session.hold_back():
                raise Interrupted("a worker was lost, and this script needs all of its ranks")
            self.on_alert(
                f"the job goes on with {ranks} of {self._ranks} ranks, as was asked. That may "
                f"change the result, since {self.not_elastic}"
            )
        self._allowed_epoch = session.epoch

    def on_call(self, kind: str) -> None:
        """For each call in the loop that crosses replicas."""
        if self._is_exempt or self.is_vouched_for:
            return
        frame: FrameType | None = sys._getframe(1)
        while frame and (role := _role_of(frame.f_globals.get("__name__"))) == "plumbing":
            frame = frame.f_back
        if frame and role == "unknown":
            file = frame.f_code.co_filename.rpartition("/")[2]
            self.note_not_elastic(f"{file}:{frame.f_lineno} calls {kind} across replicas")
            if self.is_in_block:
                self.hold_back_if_too_few()

    def on_batch(self, iterator: Any) -> None:
        """A DataLoader that two steps in a row read from is the script's source of data."""
        if self._is_exempt or self.is_vouched_for or self.lost_in_a_resume:
            return
        last, vars(iterator)["reknit_try"] = vars(iterator).get("reknit_try"), self._tries
        if last == self._tries - 1 and _torch.tensors.has_given_batches(iterator):
            self.unrecoverable = self.unrecoverable or OWN_LOADER
            self.lost_in_a_resume = f"{OWN_LOADER}; {_LOADER_WAY_OUT}"
            self.tell()
            if self._session and self._session.epoch != self._first_epoch:
                raise UsageError(f"a fault has changed the samples: {self.lost_in_a_resume}")
