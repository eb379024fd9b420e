"""The native plane: shared memory inside a node, and the agents' connections between nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from reknit._basics import _memory, _progress
from reknit._basics._call import Call, Members
from reknit._native import Communicator, Express, Link, Post

from ._work import Work


class NativePlane:
    """The communicators of one epoch. Each is opened when its group first needs it."""

    def __init__(self, link: Link, epoch: int, present: Callable[[Members], list[int]]) -> None:
        self._link, self._epoch, self._present = link, epoch, present
        self._communicators: dict[str, Communicator] = {}
        self._expresses: dict[str, Express] = {}
        self._posts: dict[str, Post] = {}
        self._renewals: Counter[str] = Counter()

    def communicator(self, members: Members) -> Communicator:
        name = members.name
        if name not in self._communicators:
            seats = self._present(members)
            unique = f"{name} #{self._renewals[name]}"
            self._communicators[name] = self._link.open(self._epoch, unique, seats, members.timeout)
        return self._communicators[name]

    def express(self, members: Members) -> Express:
        name = members.name
        if name not in self._expresses:
            communicator, page = self.communicator(members), _progress.current()
            self._expresses[name] = Express(communicator, page, name, members.timeout)
        return self._expresses[name]

    def renew(self, members: Members) -> None:
        """Has the group's next collective open a new communicator. Every member must call it."""
        self._communicators.pop(members.name, None)
        self._renewals[members.name] += 1

    def _post(self, members: Members) -> Post:
        name = members.name
        if name not in self._posts:
            seats = self._present(members)
            self._posts[name] = self._link.open_post(self._epoch, name, seats, members.timeout)
        return self._posts[name]

    def submit(self, members: Members, call: Call, background: bool) -> Work:
        inputs, outputs = (list(map(_memory.on_host, ts)) for ts in (call.inputs, call.outputs))
        read, written = _memory.spans(inputs), _memory.spans(outputs)
        pending = (
            self._post(members).submit(
                bool(read), (read or written)[0], call.dtype, call.tag, call.root
            )
            if call.is_message
            else self.communicator(members).submit(
                call.kind, read, written, call.dtype, call.op, call.root or 0, background
            )
        )
        work = Work(call.outputs, pending, held=inputs)
        return work.and_then(lambda: _memory.copy_back(zip(call.outputs, outputs, strict=True)))

    def abort(self) -> None:
        for communicator in list(self._communicators.values()):
            communicator.abort()
        for post in self._posts.values():
            post.abort()
