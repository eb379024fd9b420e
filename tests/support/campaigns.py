"""Whom a campaign may kill next, and when its job is whole again."""

import os

SEED = int(os.environ.get("REKNIT_CAMPAIGN_SEED", 1))
# Fewer than the faults in a row at which reknit takes a step or a seat to be hopeless.
MAX_IN_A_ROW = 5


def victims(events, killed):
    """The workers whose death would leave a copy of the state, and not exhaust a budget."""
    started = {e["worker"]: e for e in events if e["event"] == "worker_started"}
    alive = {worker for worker, e in started.items() if e["pid"] not in killed}
    joined = set()
    for event in events:
        if event["event"] == "plan":
            members = {member["seat"]: member["worker"] for member in event["members"]}
        elif event["event"] == "joined":
            joined.add(members[event["seat"]])
    copies = {worker for worker in alive if worker in joined or not started[worker]["joiner"]}
    return [started[worker]["pid"] for worker in sorted(alive) if copies - {worker}]


def is_whole(run, kills, ranks=4):
    events = run.events()
    assert len(run.events("fault")) <= kills, "a worker has failed by itself"
    plan = [e for e in events if e["event"] == "plan"][-1]
    last = {e["event"]: at for at, e in enumerate(events) if e.get("rank", 0) is not None}
    settled = (
        last.get("recovered", 0) > last.get("fault", -1) and last.get("joined", 0) > last["plan"]
    )
    return len(run.events("fault")) == kills and len(plan["members"]) == ranks and settled
