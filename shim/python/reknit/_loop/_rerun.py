"""Finishes the step whose checkpoint was saved while the code after its commit point still ran.

That code may change the state, as a scheduler does that goes by an evaluation. The only way into it
leads through the step's block. So the block runs once more, and what it has done is thrown away by
loading the checkpoint again, at the place where that was taken.
"""

from __future__ import annotations

import torch

from reknit import _torch
from reknit._basics import _progress
from reknit._checkpoint._checkpoints import Checkpoints
from reknit._checkpoint._folder import Place
from reknit._data._stream import StreamFeed
from reknit._state._forgotten import parameters_of
from reknit._voting._rounds import Rounds

from ._step import Feed, Step, Terms


class Rerun(Step):
    def __init__(
        self,
        index: int,
        rounds: Rounds,
        terms: Terms,
        feed: Feed | None,
        checkpoints: Checkpoints,
    ) -> None:
        feed = feed.from_the_start() if isinstance(feed, StreamFeed) else feed
        super().__init__(index, rounds, terms.shards, terms.seed, terms.commit, feed, terms.losses)
        self._checkpoints = checkpoints
        self._loaded_at: Place | None = None
        self._is_real = False
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def _vote(self) -> None:
        self._rounds.commit("run", "the rest of the last step")
        self._rounds.forget_edge()
        facts, self._checkpoints.rerun = self._checkpoints.rerun, None
        assert facts
        self._means, self._is_finite = facts["means"], facts["is_finite"]

    def _before_update(self, optimizer: torch.optim.Optimizer, is_certain: bool) -> None:
        """The code that follows may evaluate or export the weights, so they stay as they are."""
        super()._before_update(optimizer, is_certain)
        if is_certain and optimizer in self._updated and self._loaded_at is None:
            held = [_torch.tensors.local(it).detach() for it in parameters_of(optimizer)]
            kept = [it.to("cpu", copy=True) for it in held]

            def put_back(*_: object) -> None:
                while kept:
                    held.pop().copy_(kept.pop())

            self._hooks.append(optimizer.register_step_post_hook(put_back))

    def _reach(self, place: Place) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if not self.committed or self._is_real or place == self._loaded_at:
            return
        with _progress.label("checkpoint"):
            contents = self._checkpoints.read(self.index + 1)
            contents.load_into(self._rounds.state, with_own=False)
        # Another position's worker may have come further than this one's, or less far.
        own = contents.description["rerun"]
        if own and own["place"] == Place.SAVE and place == Place.EDGE:
            self._rounds.alert(
                "checkpoint",
                f"step {self.index} has not called job.save() again, so what the loop did to the "
                "state after that call is lost; make it the last line of the loop's body",
            )
        self._loaded_at, self._is_real = place, place >= (own["place"] if own else Place.EDGE)
