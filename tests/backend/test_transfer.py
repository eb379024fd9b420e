"""How state moves to a joiner: from several donors, and into the joiner's own tensors."""

import pytest

from small_jobs import PRELUDE, job

LARGE = """
import json, re

def peak():
    return int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024

def digest():
    moments = [value for kept in optimizer.state.values() for value in kept.values()]
    return [float(t.double().sum()) for t in [*model.parameters(), *model.buffers(), *moments]]

from reknit._state import _transfer
start, given = _transfer._Pair.start, [0]
def counted(pair, parts, *args, **options):
    given[0] += sum(part.nbytes for part in parts)
    if given[0] > 1 << 20 and sys.argv[1:]:
        die_once(sys.argv[1], "donor died")
    return start(pair, parts, *args, **options)
_transfer._Pair.start = counted

model = torch.nn.ParameterList(torch.rand(1 << 20) for _ in range(12))
model.append(torch.rand(300, 200).t())
model.register_buffer("seen", torch.zeros(1))
optimizer = torch.optim.AdamW(model.parameters())
job = reknit.Job({"model": model, "optimizer": optimizer})
before, places, grown = peak(), [p.data_ptr() for p in model], None
for step in job.steps(3):
    grown = peak() - before if grown is None else grown
    with step:
        if step.index == 2:
            die_once(3)
        for parameter in model:
            parameter.grad = torch.rand_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        model.seen += 1
in_place = places == [p.data_ptr() for p in model]
said = {"seat": job.seat, "given": given[0], "grown": grown, "in_place": in_place}
os.write(1, json.dumps(said | {"digest": digest()}).encode() + b"\\n")
"""
PARAMETERS = 12 * 4 << 20


def by_seat(run):
    seats = sorted(run.finish().printed(), key=lambda said: said["seat"])
    assert len(seats) == 4 and all(said["digest"] == seats[0]["digest"] for said in seats)
    assert set(run.actions()) == {"repair"}
    return seats


def test_donors_share_the_work_and_the_joiner_holds_no_second_copy(launch):
    *donors, joiner = by_seat(launch(PRELUDE + LARGE, flags="--on-failure repair"))
    assert all(0.8 < donor["given"] / PARAMETERS < 1.2 for donor in donors)
    # It had no moments before, which are twice the parameters.
    assert joiner["in_place"] and 1.9 < joiner["grown"] / PARAMETERS < 2.7


@pytest.mark.full
@pytest.mark.parametrize("donor", [0, 2])
def test_a_donor_dies_while_others_give_and_the_next_transfer_succeeds(launch, donor):
    run = launch(PRELUDE + LARGE, donor, flags="--on-failure repair")
    by_seat(run)
    assert [fault["seat"] for fault in run.events("fault")] == [3, donor]


@pytest.mark.full
def test_donors_agree_on_the_size_of_a_model_that_an_evaluation_left_unsharded(launch):
    script = job("""
        from torch.distributed.fsdp import fully_shard

        # Its parameters are large only if they are counted twice.
        model = fully_shard(torch.nn.Linear(4, 300_000), mesh=reknit.mesh())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loop = reknit.Job({"model": model, "optimizer": optimizer})

        @torch.no_grad()
        def evaluate():
            model(torch.ones(1, 4))
            die_once(2)
            dist.barrier()

        for step in loop.steps(2):
            with step:
                work(step)
                optimizer.step()
            loop.run("evaluation", evaluate)
    """)
    run = launch(script, ranks=3, flags="--mesh dp_replicate=3,dp_shard=1 --on-failure repair")
    assert run.finish().actions() == ["repair"] and len(run.events("joined")) == 1
