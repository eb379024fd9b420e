"""The parts of the Python interface that one process can show."""

import collections
import json
import random
import shutil

import numpy
import pytest
import torch

import reknit
from harness import FIXTURES
from reknit._basics import _seeds
from reknit._checkpoint._files import Part, merge
from reknit._checkpoint._folder import Folder
from reknit._distributed import _ddp
from reknit._state import _codec, _image
from reknit._state._state import State, load_exactly


@pytest.fixture(autouse=True)
def no_ddp_of_other_tests(monkeypatch):
    """A Job's state takes in every DDP of its process."""
    monkeypatch.setattr(_ddp, "_made", [])


def make_job(**options):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return reknit.Job({"model": model, "optimizer": optimizer}, **options), optimizer


class Drawn(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return index, random.random() + numpy.random.rand() + torch.rand(()).item()


def samples(steps, start=0, **options):
    job, _ = make_job(shards=3)
    data, seen = reknit.Batches(Drawn(), 2, **options), []
    assert len(data) == 2
    for step in job.steps(steps, start, data):
        with step:
            batches = [
                zip(*(part.tolist() for part in shard.batch), strict=True)
                for shard in step.shards()
            ]
            seen.append(
                (step.pass_index, step.ends_pass, [pair for batch in batches for pair in batch])
            )
    return seen


def test_a_pass_has_each_sample_once_and_drops_a_partial_batch():
    seen = samples(4)
    assert [step[:2] for step in seen] == [(0, False), (0, True), (1, False), (1, True)]
    first, second = (dict(seen[at][2] + seen[at + 1][2]) for at in (0, 2))
    assert len(first) == len(second) == 12 and list(first) != list(second)
    assert all(first[index] != second[index] for index in first.keys() & second.keys())
    assert [index for index, _ in samples(1, shuffle=False)[0][2]] == list(range(6))


def test_samples_depend_neither_on_loader_processes_nor_on_the_start():
    assert samples(5, start=3, num_workers=2) == samples(5)[3:]


def test_each_shard_and_each_use_has_a_seed_of_its_own():
    def draws(seed):
        for step in make_job(shards=2, seed=seed)[0].steps(2):
            yield random.random()
            with step:
                yield from [torch.rand(()).item() for _ in range(2) for _ in step.shards()]

    assert list(draws(1)) == list(draws(1))
    assert len({*draws(1), *draws(2)}) == 20


def test_seeds_keep_their_values():
    assert _seeds.derive(0, 1, 2, 0) == 8190076983322058563


def test_the_commit_point_is_the_first_update_even_one_that_is_skipped():
    job, optimizer = make_job()
    scaler, weight = torch.amp.GradScaler("cpu"), optimizer.param_groups[0]["params"][0]
    before = weight.clone()
    for step in job.steps(1):
        with step:
            torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1).step()
            scaler.scale(weight.sum() * float("inf")).backward()
            assert not step.committed
            scaler.step(optimizer)
            assert step.committed and torch.equal(weight, before)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda step, _: [shard.weight for shard in list(step.shards())], "use step.share"),
        (
            lambda step, optimizer: [optimizer.step() for _ in step.shards()],
            "shards would be left out",
        ),
        (lambda step, _: next(step.shards()), "shards would be left out"),
        (lambda step, _: step.means, "only once the step has committed"),
        (lambda step, _: step.mean("x", torch.zeros(2)), "takes one number"),
        (lambda step, _: next(step.shards()).batch, "needs data"),
    ],
)
def test_misuse_of_a_step_says_what_to_do(misuse, message):
    job, optimizer = make_job(shards=2)
    with pytest.raises(reknit.UsageError, match=message):
        for step in job.steps(1):
            with step:
                misuse(step, optimizer)


def test_a_step_must_be_entered_and_a_job_has_one_loop():
    job, _ = make_job()
    with pytest.raises(reknit.UsageError, match="write `with step:`"):
        list(job.steps(2))
    with pytest.raises(reknit.UsageError, match="one loop"):
        job.steps(2)


def send(value):
    encoder = _codec.Encoder()
    description = json.loads(json.dumps(encoder.encode(value, "value")))
    received = [
        _codec.unpack(form, host.clone()) for form, host in map(_codec.pack, encoder.tensors)
    ]
    return _codec.decode(description, received), received


def test_plain_state_arrives_with_its_types():
    value = {
        1: [None, True, 2**70, float("inf"), "é", b"\0", 1j, (1, [2]), {3}, frozenset()],
        ("a", 2): [
            collections.Counter({5: 1}),
            collections.deque([1], 3),
            collections.OrderedDict(a=1),
        ],
        "more": [
            torch.bfloat16,
            torch.device("cpu"),
            torch.Size([2]),
            collections.defaultdict(list),
        ],
        "numpy": [numpy.float32(0.1), numpy.arange(6).reshape(2, 3).T],
    }
    assert repr(send(value)[0]) == repr(value)


def test_tensors_keep_their_strides_and_tied_ones_are_sent_once():
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    (first, again, part), tensors = send([image, image.detach(), image[:, 1]])
    assert len(tensors) == 2 and first is again and first.stride() == image.stride()
    assert torch.equal(first, image) and torch.equal(part, image[:, 1])


def test_state_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(reknit.UsageError, match="nested more than 64 deep"):
        send(loop)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_optimizers_moments_are_not_rounded_to_its_parameters_type():
    donor, joiner = (torch.optim.SGD([torch.zeros(1, dtype=torch.bfloat16)], 0.1) for _ in range(2))
    donor.state[donor.param_groups[0]["params"][0]]["moment"] = torch.tensor([1.0001])
    load_exactly(joiner, send(donor.state_dict())[0])
    torch.testing.assert_close(
        joiner.state_dict()["state"], donor.state_dict()["state"], rtol=0, atol=0
    )


class Counting:
    """A stream whose state is an array, and which notes how much it was asked to read."""

    def __init__(self, shard, read):
        self.shard, self.next, self.read = shard, numpy.zeros(1, dtype=int), read

    def __len__(self):
        raise TypeError("as a DataLoader over an IterableDataset does")

    def __iter__(self):
        while self.next[0] < 5 + self.shard:
            self.next += 1
            self.read.append(self.shard)
            yield [self.shard, int(self.next[0]), random.random()]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def streamed(steps, factory, **options):
    job, seen = make_job(shards=2, **options)[0], []
    for step in job.steps(steps, data=reknit.Stream(factory)):
        with step:
            seen += [shard.batch for shard in step.shards()]
    return seen


@pytest.mark.parametrize("has_state", [True, False])
def test_a_stream_goes_on_from_its_cursors_and_ends_with_its_shortest_shard(tmp_path, has_state):
    def factory(shard, _shards):
        return Counting(shard, read) if has_state else iter(Counting(shard, read))

    read = []
    whole = streamed(None, factory)
    assert [batch[:2] for batch in whole] == [[s, n] for n in range(1, 6) for s in range(2)]
    first = streamed(3, factory, checkpoint_dir=tmp_path)
    read.clear()
    assert first + streamed(None, factory, checkpoint_dir=tmp_path) == whole
    assert read.count(0) == (2 if has_state else 5)
    assert streamed(None, factory, checkpoint_dir=tmp_path) == []


def test_a_stream_without_a_batch_is_refused():
    with pytest.raises(reknit.UsageError, match="the stream of shard 1 has no batch"):
        streamed(None, lambda shard, _: range(1 - shard))


def resumed(folder, steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    job = reknit.Job({"model": model, "optimizer": optimizer}, checkpoint_dir=folder)
    ran = []
    for step in job.steps(steps):
        with step:
            model.bias.grad = torch.ones(1)
            optimizer.step()
        ran.append(step.index)
    return ran, model.bias.item()


def test_a_checkpoint_of_version_1_opens(tmp_path):
    shutil.copytree(FIXTURES / "checkpoints-1", tmp_path / "old")
    assert resumed(tmp_path / "old", 3) == ([2], resumed(tmp_path / "new", 3)[1])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("reknit.json", lambda old: old.replace(b'"version": 1', b'"version": 9'), "version 9"),
        ("__0_0.distcp", lambda old: old[:100], "is damaged .* move them away"),
        (
            "reknit-0.json",
            lambda old: old.replace(b'"model.bias": ', b'"model.bias": 1'),
            "checksum",
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_refused_and_kept(tmp_path, name, change, message):
    resumed(tmp_path, 2)
    (path := tmp_path / "step-00000002" / name).write_bytes(change(path.read_bytes()))
    with pytest.raises(reknit.UsageError, match=message):
        resumed(tmp_path, 3)
    assert path.exists()


def test_a_checkpoint_of_another_script_is_refused_and_kept(tmp_path):
    resumed(tmp_path, 2)
    job = reknit.Job({"other": torch.nn.Linear(2, 1)}, checkpoint_dir=tmp_path)
    with pytest.raises(reknit.UsageError, match="does not fit"):
        next(job.steps(3))
    assert (tmp_path / "step-00000002").exists()


def test_a_worker_that_the_job_has_left_behind_publishes_nothing(tmp_path):
    folder = Folder(tmp_path, keep=None)
    folder.mark("first", 0)
    for token, epoch in (("first", 1), ("second", 0)):
        folder.mark(token, epoch)
        (late := folder.unfinished("first", "0-5")).mkdir()
        with pytest.raises(OSError, match=r"has taken .* over"):
            folder.publish(late, 5, "first", 0)
    assert folder.steps() == []


def test_a_late_mark_leaves_later_epochs_alone_and_a_part_that_has_gone_is_missed(tmp_path):
    folder = Folder(tmp_path, keep=None)
    folder.mark("job", 2)
    (state := State({"model": torch.nn.Linear(1, 1)})).survey()
    image = _image.describe(state, for_checkpoints=True)
    Part(image, 0, {}, lambda: True).write(unfinished := folder.unfinished("job", "2-5"), 0)
    folder.mark("job", 1)
    assert not folder.is_marked("job", 1)
    (unfinished / "__0_0.distcp").write_bytes(b"short")
    with pytest.raises(OSError, match="shorter than what was written"):
        merge(unfinished, 1, {})
