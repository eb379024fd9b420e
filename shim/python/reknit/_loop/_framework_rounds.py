"""The two kinds of round in a loop that a framework owns."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator

from reknit._basics import _progress
from reknit._checkpoint._folder import Place
from reknit._voting._rounds import Rounds

from ._step import Shard, Step, Terms


class _Round(Step):
    def __init__(
        self, index: int, rounds: Rounds, terms: Terms, before_vote: Callable[[], None]
    ) -> None:
        super().__init__(index, rounds, terms.shards, terms.seed, terms.commit, None, terms.losses)
        self._before_vote = before_vote

    def _reach(self, place: Place) -> None:
        """The next edge follows at once, so a last save need not go back to any place in here."""

    def _commit_as(self, name: str) -> None:
        self._before_vote()
        self._rounds.commit("run", name)
        self._rounds.forget_edge()
        self.committed = True


class FrameworkStep(_Round):
    """One try at an update. It commits at `commit`, or else at the end of its block."""

    numbers: Callable[[], dict[str, object]]

    def shards(self, count: int | None = None) -> Iterator[Shard]:
        """As for any step. `count` is this step's number of them, if not one for each seat."""
        if count is not None:
            self._divide(count)
        return super().shards()

    def _each_shard(self, use: int) -> Generator[Shard, None, None]:
        before = self.numbers()
        yield from super()._each_shard(use)
        self._note_counters(before)

    def _note_counters(self, before: dict[str, object]) -> None:
        """One that counts a rank's micro-batches would run faster with fewer ranks."""
        for name, value in self.numbers().items():
            if value is not before.get(name) and value != before.get(name):
                self._rounds.constraints.note_not_elastic(f"{name} changes with each micro-batch")

    def commit(self) -> None:
        """Call it when the gradients are whole, before any weight changes."""
        self._leave_last_shard()
        self._pass_commit_point("commit() is called")

    def skip(self) -> None:
        """Commits a try that has found nothing to train on. It does not count as a step."""
        if self._use:
            self._use.close()
        self._commit_as("an empty step")

    def _check_elastic(self) -> None:
        """The framework knows that, and says so."""

    def _vote(self) -> None:
        self._before_vote()
        super()._vote()


class Phase(_Round):
    """Work between two steps, which commits at the end of its block."""

    name = ""

    def _show_start(self) -> None:
        _progress.current().beat()

    def _show_end(self) -> None:
        pass

    def _pass_commit_point(self, what: str) -> None:
        self._commit_as(self.name)
