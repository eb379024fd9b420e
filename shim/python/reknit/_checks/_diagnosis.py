"""What it means that the copies of one position differ."""

from __future__ import annotations

from collections import Counter
from typing import Literal, NamedTuple

# A joiner is of long standing once it has agreed with the others for this many steps.
STANDING = 100
_NAMED = 3


class Copy(NamedTuple):
    seat: int
    rank: int
    # The step at which it got its state; None if it never left.
    joined_at: int | None
    repaired_at: int | None
    # Copies with equal states have one.
    variant: int


class Variant(NamedTuple):
    settings: dict[str, str]
    # For each parameter, the digests of it and of what is kept for it, by their names.
    tensors: dict[str, dict[str, int]]


class Finding(NamedTuple):
    kind: Literal["corrupt", "drift", "unexplained"]
    # The seats whose state stands, and those that differ from it.
    trusted: list[int]
    odd: list[int]
    # The first setting or tensor that differs, and a sentence about all.
    name: str
    text: str


def _differences(ours: Variant, theirs: Variant) -> tuple[list[str], dict[str, list[str]]]:
    def differing(one: dict[str, object], other: dict[str, object]) -> list[str]:
        return [key for key in one | other if one.get(key) != other.get(key)]

    tensors = {
        name: differing({**ours.tensors.get(name, {})}, {**theirs.tensors.get(name, {})})
        for name in differing({**ours.tensors}, {**theirs.tensors})
    }
    return differing({**ours.settings}, {**theirs.settings}), tensors


def _ranks(copies: list[Copy]) -> str:
    more = f" and {len(copies) - 8} more" if len(copies) > 8 else ""
    listed = ", ".join(str(copy.rank) for copy in copies[:8])
    return f"rank{'s' * (len(copies) > 1)} {listed}{more}"


def _age(copy: Copy) -> int:
    return -1 if copy.joined_at is None else copy.joined_at


def diagnose(
    copies: list[Copy], variants: dict[int, Variant], trained: set[str], step: int
) -> Finding:
    """`trained` are the parameters that an optimizer updates."""
    elders = [copy for copy in copies if _age(copy) == min(map(_age, copies))]
    standing = [c for c in copies if c in elders or step - _age(c) >= STANDING]
    (commonest, votes), *_ = Counter(copy.variant for copy in standing).most_common()

    def finding(kind: Literal["corrupt", "drift", "unexplained"], variant: int) -> Finding:
        trusted = [copy for copy in copies if copy.variant == variant]
        odd = [copy for copy in copies if copy.variant != variant]
        ours, theirs = variants[variant], variants[odd[0].variant]
        settings, tensors = _differences(ours, theirs)
        names = settings + [name for names in tensors.values() for name in names]
        if settings:
            mine, other = ours.settings.get(names[0]), theirs.settings.get(names[0])
            alike = [copy for copy in odd if copy.variant == odd[0].variant]
            text = f"{names[0]} is {mine} on {_ranks(trusted)}, but {other} on {_ranks(alike)}"
        else:
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            text = (
                f"{', '.join(names[:_NAMED])}{more} differ{'s' * (len(names) == 1)} "
                f"between {_ranks(trusted)} and {_ranks(odd)}"
            )
        return Finding(kind, [c.seat for c in trusted], [c.seat for c in odd], names[0], text)

    suspect = next((c for c in standing if c.variant != commonest), None)
    do_elders_agree = len({copy.variant for copy in elders}) == 1
    if suspect:
        settings, tensors = _differences(variants[commonest], variants[suspect.variant])
        # A flipped bit stays in its parameter. A joiner's drift seldom does.
        is_confined = not settings and len(tensors) == 1
        # As with an average of the weights that only rank 0 keeps up, which a repair would undo.
        is_on_purpose = not settings and len(tensors) > 1 and trained.isdisjoint(tensors)
        has_returned = suspect.repaired_at is not None and step - suspect.repaired_at < STANDING
        may_be_corrupt = (
            not is_on_purpose and not has_returned and (is_confined or not do_elders_agree)
        )
        if may_be_corrupt and votes == len(standing) - 1 > 1:
            return finding("corrupt", commonest)
        if not do_elders_agree or (is_confined and not has_returned and len(standing) == 2):
            return finding("unexplained", commonest)
    return finding("drift", elders[0].variant)
