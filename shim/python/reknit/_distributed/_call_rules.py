"""Which of a script's calls are allowed where it now stands, and which need not be made."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal

from reknit import _torch
from reknit._basics import _memory
from reknit._basics._call import Call, Members
from reknit._native import UsageError


class CallRules:
    def __init__(self) -> None:
        # Why no collective may be called at present.
        self._refusal: str | None = None
        # Inside step.shards(), whether all replicas have shares of one size.
        self._even_shares: bool | None = None
        self._in_last_shard = False
        self._holds_gradients_back = self._is_syncing_state = self._skips_calls = False
        self._checks_later: Literal["none", "floats", "all"] = "none"
        self._on_call_across: Callable[[str], None] | None = None

    def refuse(self, reason: str | None) -> str | None:
        """Gives the reason that held before."""
        before, self._refusal = self._refusal, reason
        return before

    def enter_shards(self, even: bool | None) -> None:
        self._even_shares, self._in_last_shard = even, False

    def enter_last_shard(self) -> None:
        self._in_last_shard = True

    def watch(self, on_call_across: Callable[[str], None] | None) -> None:
        """The function hears of each call that crosses replicas."""
        self._on_call_across = on_call_across

    def check_later(self, calls: Literal["none", "floats", "all"]) -> None:
        """Says whose garbage can do no harm before the vote. That of integers may be an index."""
        self._checks_later = calls

    def is_checked_later(self, call: Call) -> bool:
        if self._checks_later != "floats":
            return self._checks_later == "all"
        return all(map(_memory.has_floats, call.outputs[:1]))

    def note_no_sync(self, is_entered: bool) -> None:
        self._holds_gradients_back = is_entered

    @property
    def holds_gradients_back(self) -> bool:
        """The script has entered DDP's no_sync, and no gradients have been reduced since."""
        return self._holds_gradients_back

    @contextlib.contextmanager
    def syncing_state(self) -> Iterator[None]:
        """While DDP makes its parameters equal to rank 0's."""
        before, self._is_syncing_state = self._is_syncing_state, True
        try:
            yield
        finally:
            self._is_syncing_state = before

    @property
    def is_syncing_state(self) -> bool:
        return self._is_syncing_state

    @contextlib.contextmanager
    def skipping_calls(self) -> Iterator[None]:
        """While every rank has the result of each call already, or the results do not matter."""
        self._skips_calls = True
        try:
            yield
        finally:
            self._skips_calls = False

    @property
    def skips_calls(self) -> bool:
        return self._skips_calls

    def has_nothing_against(self, members: Members) -> bool:
        return not self._refusal and (self._even_shares is None or members.role is not None)

    def note(self, members: Members, kind: str, in_backward: bool = False) -> None:
        if self._on_call_across and members.role is None and kind != "barrier":
            self._on_call_across(kind)
        self._holds_gradients_back &= not in_backward

    def check_place(self, kind: str) -> None:
        if self._refusal:
            raise UsageError(f"{kind} {self._refusal}")

    def check_shares(self, kind: str, in_backward: bool, replicas: int) -> None:
        """For a call across replicas."""
        if self._even_shares is not False or kind == "broadcast":
            return
        if _torch.fsdp.is_gathering():
            raise UsageError(
                f"fully_shard spans {replicas} ranks or replicas, and each must compute as many "
                f"shards as the others; give the Job a multiple of {replicas} as its shards"
            )
        # A pipeline schedule has FSDP sync its gradients after the backward passes.
        if not (self._in_last_shard and (in_backward or _torch.fsdp.is_reducing())):
            raise UsageError(
                f"{kind} inside step.shards() needs shares of one size on all replicas, and "
                f"{replicas} replicas do not divide the shards; use step.mean(), "
                "call it after that loop, or keep the job at a size that does"
            )
