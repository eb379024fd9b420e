"""The communicators that the script uses on a device, so that an epoch can build all at once."""

from __future__ import annotations

from collections.abc import Iterator

from reknit._basics._call import Call, Members

# A group by the order of its making, which all copies share; a kind of call, its peer, its device.
Route = tuple[int, str, int, str]


class Routes:
    def __init__(self) -> None:
        self._groups: list[Members] = []
        self._numbers: dict[str, int] = {}
        self._used: dict[Route, None] = {}

    def add_group(self, members: Members) -> None:
        self._numbers[members.name] = len(self._groups)
        self._groups.append(members)

    def note(self, members: Members, call: Call, device_type: str) -> None:
        # Only inside a replica does a rank stay the same peer.
        if members.name in self._numbers and (members.role or not call.is_message):
            kind, peer = (call.kind, call.root or 0) if call.is_message else ("collective", 0)
            self._used[self._numbers[members.name], kind, peer, device_type] = None

    def export(self) -> list[Route]:
        return list(self._used)

    def adopt(self, routes: list[Route]) -> None:
        for number, kind, peer, device_type in routes:
            if number < len(self._groups):
                self._used[number, kind, peer, device_type] = None

    def __iter__(self) -> Iterator[tuple[Members, Call, str]]:
        for number, kind, peer, device_type in self.export():
            yield self._groups[number], Call(kind, [], [], root=peer), device_type
