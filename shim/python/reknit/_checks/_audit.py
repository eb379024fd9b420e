"""Replicas prove that they are equal.

Each step's vote carries a fingerprint of the optimizers' settings and of one part of the parameters
and the optimizers' state. All of it is compared where that differs, after a worker's first step,
before a checkpoint, and at the loop's end.
"""

from __future__ import annotations

import json
import random
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from reknit._basics import _progress
from reknit._distributed._session import Session
from reknit._state import _codec, _fingerprint, _transfer
from reknit._voting._resilient_rounds import ResilientRounds

from ._diagnosis import STANDING, Copy, Finding, Variant, diagnose

if TYPE_CHECKING:
    from reknit._native import Round, Sums

# The steps in which every part has its turn. Even across a new cut, none waits for 100.
ROTATION = 48
_BALANCE, _REQUEST = "\0fingerprint", "\0comparison"


class Audit:
    def __init__(
        self,
        rounds: ResilientRounds,
        session: Session,
        on_drift: Callable[[str, list[int]], NoReturn],
    ) -> None:
        self._rounds, self._session, self._state = rounds, session, rounds.state
        self._on_drift = on_drift
        self._rotation: _fingerprint.Rotation | None = None
        self._part: list[int | Tensor] = []
        self._is_due = self._wants_flip = self._has_drifted = False
        # The steps at whose edges this worker's whole state was last found equal, and was repaired.
        self._compared_at: int | None = None
        self._repaired_at: int | None = None
        rounds.payloads.append(self)
        rounds.on_epoch.append(self._on_epoch)

    def _on_epoch(self) -> None:
        self._rotation = None

    @property
    def _is_on(self) -> bool:
        """All members find the same, and so go through the same votes."""
        is_settled = self._rounds.constraints.replicas_differ or self._has_drifted
        return self._rounds.replicas > 1 and not is_settled

    @property
    def _takes_part(self) -> bool:
        """All copies of one position find the same."""
        return self._is_on and self._rounds.constraints.expects_equal_replicas

    def begin_step(self, step: int) -> None:
        """Must come before any lazy copy of the state, which a read of raw memory makes real."""
        if not self._takes_part:
            return
        self._state.reshard()
        if self._rotation is None or step % ROTATION == 0:
            parameters = list(filter(_codec.is_tensor, self._state.parameters()))
            self._rotation = _fingerprint.Rotation(parameters, ROTATION)
        self._wants_flip |= self._session.link.take_flip()
        if self._wants_flip:
            self._flip_a_bit(self._rotation, step)
        self._part = self._rotation.begin(step, self._state.optimizers)

    def _flip_a_bit(self, rotation: _fingerprint.Rotation, step: int) -> None:
        """For a drill. It picks from the part that is next, so that only one step is tainted."""
        since = (self._rounds.joined_at, self._repaired_at)
        if all(at is None or step - at >= STANDING for at in since):
            for parameter, start, stop, _ in rotation.parts[step % ROTATION][:1]:
                element = _fingerprint.flat(parameter)[random.SystemRandom().randrange(start, stop)]
                element.reshape(1).view(torch.uint8)[0] ^= 1 << (7 if element.itemsize > 2 else 1)
                self._wants_flip = False

    def _balance(self, digest: int) -> Sums:
        return {_BALANCE: (self._session.balance(digest), 1)}

    def news(self, round: Round) -> Sums:
        if round != "step" or not self._takes_part:
            return {}
        values = _fingerprint.of_settings(self._state.optimizers), _fingerprint.finish(self._part)
        # A comparison before its first step says nothing of how a worker trains.
        joined_at = self._rounds.joined_at
        began = self._rounds.first_step if joined_at is None else joined_at
        is_new = self._compared_at is None or self._compared_at <= began
        return self._balance(_fingerprint.of_values(values)) | (
            {_REQUEST: (0.0, 1)} if is_new else {}
        )

    def on_tally(self, round: Round, sums: Sums) -> None:
        if round == "step":
            balance, is_asked = sums.pop(_BALANCE, (0.0, 0))[0], sums.pop(_REQUEST, None)
            self._is_due = bool(balance or is_asked)

    def at_edge(self) -> None:
        # The others go through with it while this worker is set aside.
        self._is_due &= self._rounds.is_seated
        if self._is_due:
            self.compare()

    def compare(self) -> bool:
        """Gives whether the replicas are equal, if need be after a repair. Every member calls it,
        and it may raise `Interrupted`."""
        rounds, step = self._rounds, self._rounds.next_step or 0
        if self._is_on:
            with _progress.label("comparison of the replicas"):
                mine = self._variant() if self._takes_part else Variant({}, {})
                digest = _fingerprint.of_values(json.dumps(mine, sort_keys=True))
                if rounds.commit("run", "comparison", lambda: self._balance(digest))[_BALANCE][0]:
                    self._answer(self._findings(mine, digest, step), step)
            self._compared_at = step
        self._is_due = False
        return not rounds.constraints.replicas_differ

    def _variant(self) -> Variant:
        state = self._state
        state.reshard()
        tensors: dict[str, dict[str, int | Tensor]] = {}
        for name, parameter in state.named_parameters().items():
            items = {name: parameter}
            for owner, optimizer in state.named_optimizers.items():
                kept = _fingerprint.kept_for(parameter, optimizer)
                items |= {f"{owner}'s {key} of {name}": item for key, item in kept}
            tensors[name] = {
                key: _fingerprint.begin([_fingerprint.flat(item)])[0]
                if isinstance(item, Tensor)
                else _fingerprint.of_values(item)
                for key, item in items.items()
            }
        # Fewer bits would do, and the digests of a large model must fit one message.
        short = {n: {k: int(v) % 1_000_000_007 for k, v in it.items()} for n, it in tensors.items()}
        settings = state.replaced_modules.changes() | _fingerprint.settings(state.named_optimizers)
        return Variant(settings, short)

    def _findings(self, mine: Variant, digest: int, step: int) -> list[Finding]:
        """Those of all positions."""
        rounds, state = self._rounds, self._state
        me = Copy(rounds.seat, rounds.rank, rounds.joined_at, self._repaired_at, digest)
        told = rounds.gather(json.dumps(me).encode(), among_copies=True)
        copies, found = [Copy(*json.loads(copy)) for copy in told], b""
        if len({copy.variant for copy in copies}) > 1:
            is_first = next(copy for copy in copies if copy.variant == digest) == me
            detail = zlib.compress(json.dumps(mine).encode()) if is_first else b""
            details = zip(copies, rounds.gather(detail, among_copies=True), strict=True)
            if copies[0] == me:
                variants = {
                    c.variant: Variant(*json.loads(zlib.decompress(it))) for c, it in details if it
                }
                updated = set(map(id, state.trained()))
                trained = {n for n, p in state.named_parameters().items() if id(p) in updated}
                found = json.dumps(diagnose(copies, variants, trained, step)).encode()
        return [Finding(*json.loads(finding)) for finding in rounds.gather(found) if finding]

    def _answer(self, findings: list[Finding], step: int) -> None:
        rounds, kinds = self._rounds, {finding.kind: finding for finding in reversed(findings)}
        if kinds.keys() == {"corrupt"}:
            pairs = [(finding.trusted[0], odd) for finding in findings for odd in finding.odd]
            _transfer.repair(self._session, self._state, pairs)
        rounds.commit("run", "diagnosis")
        clean = max(step - 1 - ROTATION, self._compared_at or 0, rounds.first_step)
        tainted = min(clean, step - 1), step - 1
        if drift := kinds.get("drift"):
            self._has_drifted = True
            self._on_drift(drift.text, [seat for finding in findings for seat in finding.odd])
        elif unexplained := kinds.get("unexplained"):
            rounds.constraints.note_replicas_differ()
            rounds.alert(
                "replicas_differ",
                f"the replicas differ after step {step - 1}: {unexplained.text}. Training goes on, "
                "the last verified checkpoint is kept, and a fault now means a restart. Look for "
                "what the script does on some ranks only, or with a rank's own loss",
            )
        elif mine := next((finding for finding in findings if rounds.seat in finding.odd), None):
            self._repaired_at = step
            self._session.link.report_corruption(
                mine.name, (max(tainted[0], 0), max(tainted[1], 0))
            )
