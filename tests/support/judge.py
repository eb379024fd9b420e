"""Judges the guarantees from the records of scripts/soaked.py. It uses nothing of reknit's.

A stint is what one process did from one receipt of state to the next. A worker that is lost may
have passed a vote that nobody else passed, so a try counts as a survivor's only if a later one in
its stint has committed, or the loop has ended there.
"""

import itertools
import json
from collections import defaultdict
from dataclasses import dataclass

from scripts import lesson

TOLERANCE = 1e-9


class Broken(Exception):
    pass


@dataclass
class Try:
    pid: str
    step: int
    epoch: int
    rank: int
    ranks: int
    share: list
    digest: str | None = None
    probe: float | None = None
    is_a_survivors: bool = False


def require(holds, guarantee, *evidence):
    if not holds:
        raise Broken(f"{guarantee}: {evidence}")


def read(folder):
    return {
        path.stem: [json.loads(line) for line in path.read_text().split("\n")[:-1]]
        for path in sorted(folder.glob("record-*.jsonl"))
    }


def stints(records):
    for pid, lines in records.items():
        stint, vouched = [], 0
        for line in [*lines, {"kind": "given"}]:
            fields = {key: value for key, value in line.items() if key != "kind"}
            match line["kind"]:
                case "try":
                    stint.append(Try(pid, **fields))
                case "commit":
                    vars(stint[-1]).update(fields)
                    vouched = len(stint) - 1
                case "end":
                    vouched = len(stint)
                case "given":
                    for it in stint[:vouched]:
                        it.is_a_survivors = True
                    yield stint
                    stint, vouched = [], 0


def grouped(tries, key):
    groups = defaultdict(list)
    for it in tries:
        groups[key(it)].append(it)
    return groups


def one_history(tries):
    for epoch, its in grouped(tries, lambda it: it.epoch).items():
        places = {(it.pid, it.rank, it.ranks) for it in its}
        pids, ranks, sizes = map(set, zip(*places, strict=True))
        is_one = len(pids) == len(ranks) == len(places) and len(sizes) == 1
        require(is_one and max(ranks) < min(sizes), "one history", epoch, places)


def one_step_redone_at_most(stint):
    for before, after in itertools.pairwise(stint):
        if before.digest:
            holds = after.step == before.step + 1 and after.epoch >= before.epoch
        else:
            holds = after.step == before.step and after.epoch > before.epoch
        require(holds, "one step redone at most", before, after)


def the_commit(step, tries):
    """Gives the tries of the one epoch in which the survivors have committed the step."""
    survivors = [it for it in tries if it.is_a_survivors]
    epochs = {it.epoch for it in survivors if it.digest}
    require(len(epochs) == 1, "committed once", step, tries)
    digests = {it.digest for it in survivors if it.epoch in epochs}
    require(None not in digests, "on every survivor or on none", step, tries)
    require(len(digests) == 1, "equal on all survivors", step, tries)
    return [it for it in tries if it.epoch in epochs]


def judge(records, saved):
    """Gives the number of steps, or raises `Broken`. `saved` is the step on disk at the end."""
    all_stints = list(stints(records))
    tries = [it for stint in all_stints for it in stint]
    one_history(tries)
    for stint in all_stints:
        one_step_redone_at_most(stint)
    steps = 1 + max(it.step for it in tries if it.digest)
    require(saved == steps, "nothing committed is lost", saved, steps)
    by_step, (model, optimizer) = grouped(tries, lambda it: it.step), lesson.model_and_optimizer()
    for step in range(steps):
        shards = [shard for it in the_commit(step, by_step[step]) for shard in it.share]
        require(sorted(shards) == list(range(lesson.SHARDS)), "same samples", step, shards)
        optimizer.zero_grad()
        lesson.loss(model, lesson.samples(step)).backward()
        optimizer.step()
        right = lesson.probe(lesson.flat_state(model, optimizer))
        for it in by_step[step]:
            is_right = it.digest is None or abs(it.probe - right) < TOLERANCE
            require(is_right, "same result", it, right)
    return steps
