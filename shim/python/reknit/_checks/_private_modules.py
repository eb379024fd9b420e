"""Finds a module outside the Job's dict that training changes, but not alike on all replicas.

It is most often an average of the weights that only rank 0 keeps up, and is lost with that rank.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from reknit._distributed._session import Session
from reknit._voting._resilient_rounds import ResilientRounds

if TYPE_CHECKING:
    from reknit._native import Round, Sums

_KEY = "\0other module "
_WAY_OUT = "keep it up on every rank, and put it in the Job's dict"


class PrivateModules:
    def __init__(self, rounds: ResilientRounds, session: Session) -> None:
        self._rounds, self._session, self._state = rounds, session, rounds.state
        # One that has differed in the last vote, and the worker that was rank 0 then.
        self._suspect: tuple[str, int] | None = None
        self._is_certain = False
        rounds.payloads.append(self)

    def _first_worker(self) -> int | None:
        plan = self._session.link.plan
        return plan.workers[0] if plan else None

    def news(self, round: Round) -> Sums:
        is_of_use = self._rounds.constraints.expects_equal_replicas and self._rounds.replicas > 1
        modules = self._state.other_modules
        if round != "step" or not (is_of_use and modules.all()) or self._is_certain:
            return {}
        # One rank may have seen a change before the others, which now look at all of each module.
        if self._suspect:
            self._state.notice_changed_modules()
        digests = modules.digests_in_turn(self._rounds.next_step or 0, self._state.found)
        return {_KEY + name: (self._session.balance(digest), 1) for name, digest in digests.items()}

    def on_tally(self, round: Round, sums: Sums) -> None:
        if not (sums or self._suspect):
            return
        ours = {key: sums.pop(key)[0] for key in sorted(sums) if key.startswith(_KEY)}
        if round != "step" or self._is_certain:
            return
        name = next((key.removeprefix(_KEY) for key, balance in ours.items() if balance), None)
        worker = self._first_worker() if name else None
        self._is_certain = bool(name and self._suspect)
        self._suspect = (name, worker) if name and worker is not None else None
        if self._is_certain:
            self._rounds.alert(
                "replicas_differ",
                f"{name} differs between the replicas, so the job ends if rank 0 changes; "
                f"{_WAY_OUT}",
            )
            if self._rounds.rank:
                self._note_loss()

    def _note_loss(self) -> None:
        if self._suspect:
            constraints = self._rounds.constraints
            constraints.lost_in_a_resume = f"only rank 0 has kept {self._suspect[0]} up; {_WAY_OUT}"

    def check(self) -> None:
        """At an edge: ends the job if the module's keeper is no longer rank 0."""
        if self._suspect and self._first_worker() not in (None, self._suspect[1]):
            self._note_loss()
            self._rounds.stop(
                f"rank 0 has changed, and {self._suspect[0]} was not the same on the other "
                f"replicas, so it would be wrong from here on; {_WAY_OUT}"
            )
