"""Modules that the loop puts into a model or takes out."""

import copy
import json

import pytest
import torch
from torch import nn

import reknit
from reknit._state._state import State
from reknit._state._undo import UndoPoint
from small_jobs import alerts, job, the_one_error, weights

full = pytest.mark.full


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.PReLU(), Apply(torch.sin), nn.Linear(4, 4))
        self.target, self.last = copy.deepcopy(self.layers), None

    def forward(self, inputs):
        outputs = self.layers(inputs) + self.target(inputs)
        return outputs if self.last is None else self.last(outputs)


class Worker:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model, spare = Net(), nn.Sequential(nn.Linear(4, 4), Apply(torch.cos), nn.Dropout(0.1))
        self.spare, self.state = spare, State({"model": self.model})
        self.state.survey()

    def load(self, exported):
        description, tensors = exported
        self.state.load(json.loads(json.dumps(description)), [it.clone() for it in tensors])

    def export(self):
        description, tensors = self.state.export()
        return description, [it.clone() for it in tensors]

    def behaviour(self):
        torch.manual_seed(0)
        own = [it.tolist() for it in self.state.parameters()]
        trained = [it.requires_grad for it in self.model.parameters()]
        outputs = self.model(torch.linspace(-1, 1, 32).view(8, 4))
        return outputs.tolist(), own, trained, len(list(self.model.modules()))


CHANGES = [
    "layers[1] = nn.LeakyReLU(0.3)",
    "layers[1] = nn.Sequential(layers[1], nn.Softmax(dim=0))",
    "layers[1] = nn.BatchNorm1d(4).eval(); layers[1].running_mean += 1",
    "layers[1] = spare; spare[2].p = 0.7",
    "layers[1], layers[2] = layers[2], layers[1]",
    "layers.insert(1, nn.Tanh())",
    "del layers[1]",
    "model.last = nn.Dropout(0.5)",
    "layers[2].function = nn.Tanh()",
    "model.target.insert(0, layers.pop(3))",
    "model.target = copy.deepcopy(layers).requires_grad_(False); model.target[0].bias += 1",
    "layers[0] = nn.Linear(4, 4); layers[3] = nn.Linear(4, 4); layers[3].weight = layers[0].weight",
    "layers[1] = model.last = nn.Dropout(0.5)",
]


def change(worker, code):
    model = worker.model
    exec(code, globals(), {"model": model, "layers": model.layers, "spare": worker.spare})


@pytest.mark.parametrize("code", CHANGES)
def test_a_change_reaches_a_new_worker_and_can_be_taken_back(code):
    donor, joiner = Worker(0), Worker(1)
    before, first, edge = donor.behaviour(), donor.export(), UndoPoint(donor.state, whole=False)
    change(donor, code)
    after, changed = donor.behaviour(), donor.export()
    assert after != before
    present = UndoPoint(donor.state, whole=False)
    edge.restore()
    assert donor.behaviour() == before
    present.restore()
    assert donor.behaviour() == after
    for exported, expected in (changed, after), (changed, after), (first, before):
        joiner.load(exported)
        assert joiner.behaviour() == expected


def test_a_module_that_has_come_in_brings_its_own_changes():
    donor, joiner = Worker(0), Worker(1)
    change(donor, "layers[1] = spare; spare[1] = nn.Tanh()")
    joiner.load(donor.export())
    assert joiner.behaviour() == donor.behaviour()


def test_a_move_to_the_next_parent_is_undone_and_sent():
    parts = ({"frozen": "a", "active": "bc"}.items() for _ in range(2))
    donor, joiner = models = [
        nn.ModuleDict({key: nn.ModuleDict({n: nn.Tanh() for n in it}) for key, it in each})
        for each in parts
    ]
    states = [State({"model": model}) for model in models]
    for state in states:
        state.survey()
    edge = UndoPoint(states[0], whole=False)
    donor.frozen["b"] = donor.active.pop("b")
    states[1].load(*states[0].export())
    edge.restore()
    assert (list(donor.frozen), list(joiner.frozen)) == (["a"], ["a", "b"])


def test_a_copy_must_not_stand_in_for_a_reference_to_another_module():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), Apply(None))
    model[2].function = model[0].forward
    (state := State({"model": model})).survey()
    model[2] = Apply(model[1].forward)
    assert "at model.2" in state.replaced_modules.obstacle()


def test_a_new_module_is_undone_like_any_other():
    worker = Worker(0)
    worker.model.last = norm = nn.BatchNorm1d(4)
    edge = UndoPoint(worker.state, whole=False)
    worker.behaviour()
    norm.eval().momentum = 0.5
    norm.bias.data += 1
    edge.restore()
    assert (norm.training, norm.momentum, norm.num_batches_tracked) == (True, 0.1, 0)
    assert not norm.bias.any()
    worker.load(worker.export())
    assert worker.model.last is norm


class Configured(nn.Linear):
    class Config:
        scale = 1

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.config = self.Config()


@pytest.mark.parametrize(
    "make",
    [
        "nn.LSTM(4, 4)",
        "nn.TransformerEncoderLayer(4, 2, 8)",
        "nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))",
        "nn.utils.spectral_norm(nn.Linear(4, 4))",
        "Configured(4, 4)",
        pytest.param("torch.compile(nn.Linear(4, 4), backend='eager')", marks=full),
    ],
)
def test_a_deep_copy_of_a_part_of_the_model_reaches_a_new_worker(make):
    models = [nn.ModuleDict({"online": eval(make), "target": eval(make)}).eval() for _ in range(2)]
    donor, joiner = states = [State({"model": model}) for model in models]
    for state in states:
        state.survey()
    models[0]["target"] = copy.deepcopy(models[0]["online"])
    next(models[0]["target"].parameters()).data += 1
    description, tensors = donor.export()
    joiner.load(description, [it.clone() for it in tensors])
    for name in models[0]:
        outputs = [model[name](torch.ones(2, 4)) for model in models]
        torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_a_parametrization_is_undone_but_reaches_no_new_worker():
    donor = Worker(0)
    before, edge = donor.behaviour(), UndoPoint(donor.state, whole=False)
    change(donor, "nn.utils.parametrize.register_parametrization(layers[0], 'weight', nn.ReLU())")
    with pytest.raises(reknit.UsageError, match=r"into a ParametrizedLinear.* before the loop"):
        Worker(1).load(donor.export())
    edge.restore()
    assert donor.behaviour() == before


@pytest.mark.parametrize(
    "code",
    [
        "layers[2] = Apply(torch.tanh)",
        "layers[2] = nn.Sequential(Apply(torch.tanh))",
        "model.last = Apply(torch.tanh)",
        "layers[2] = nn.Tanh(); layers[2].register_forward_hook(lambda *_: None)",
        "layers[2] = nn.Linear(4, 4); layers[2].weight = layers[0].weight",
    ],
)
def test_one_that_a_new_worker_cannot_make_is_an_error(code):
    donor, joiner = Worker(0), Worker(1)
    change(donor, code)
    with pytest.raises(reknit.UsageError, match=r"at model\.la.* before the loop") as error:
        joiner.load(donor.export())
    assert donor.state.replaced_modules.obstacle() == str(error.value)
    after = donor.behaviour()
    donor.load(donor.export())
    assert donor.behaviour() == after


def test_large_modules_that_differ_only_at_their_ends_are_told_apart():
    workers = Worker(0), Worker(1)
    for worker, last in zip(workers, ("nn.Tanh()", "nn.Sigmoid()"), strict=True):
        change(worker, f"layers[1] = nn.Sequential(*[nn.ReLU() for _ in range(40)], {last})")
        worker.model.layers[1].register_forward_hook(lambda *_: None)
    one, other = (worker.state.replaced_modules.changes() for worker in workers)
    assert one != other and len(one["the module model.layers.1"]) <= 200
    with pytest.raises(reknit.UsageError, match="a new worker cannot make"):
        workers[1].load(workers[0].export())


def replacing(change="layers[1] = torch.nn.Tanh()", kills=(), steps=8, folder=None):
    """The module changes after it was used in step 2, which a fault may bring again."""
    return job(f"""
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.PReLU())
        model = DDP(layers, find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        state = dict(model=model, optimizer=optimizer)
        job = reknit.Job(state, shards=2, checkpoint_dir={folder!r})
        for step in job.steps({steps}):
            with step:
                work(step)
                if step.index in {list(kills)}:
                    die_once(0, f"died-{{step.index}}")
                optimizer.step()
            if step.index == 2:
                {change}
        print(json.dumps({{"weights": layers[0].weight[0].tolist()}}), flush=True)
        """)


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=full)])
def test_redone_steps_joiners_and_resumes_keep_every_bit(launch, tmp_path, ranks):
    def run(flags="--on-failure repair", **options):
        return launch(replacing(**options), ranks=ranks, flags=flags).finish()

    calm, folder = weights(run()), str(tmp_path / "saved")
    assert weights(faulty := run(kills=[2, 5])) == calm and len(faulty.events("fault")) == 2
    run(steps=5, folder=folder)
    assert weights(resumed := run(folder=folder)) == calm and resumed.event("resumed")["step"] == 5


@full
def test_a_redone_step_must_make_its_change_again_but_may_take_it_back(launch):
    script = job("""
        layers, is_first = torch.nn.Sequential(torch.nn.Linear(4, 4)), True
        model = DDP(layers)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in reknit.Job(dict(model=model, optimizer=optimizer)).steps(2):
            with step:
                if is_first or sys.argv[1] == "always":
                    layers.append(torch.nn.Tanh())
                is_first = False
                dist.barrier()  # Or rank 0 may not have begun the step.
                die_once(1)
                work(step)
                del layers[1:]
                optimizer.step()
        """)
    assert launch(script, "always", ranks=2, flags="--on-failure scale-in").finish().actions()
    error = the_one_error(launch(script, "once", ranks=2, flags="--on-failure scale-in"))
    assert "step 0 changed the modules in model.module before a fault, but not when" in error


@full
def test_survivors_go_on_with_a_model_that_has_lost_a_parameter(launch):
    run = launch(replacing(kills=[5]), ranks=2, flags="--on-failure scale-in").finish()
    assert len(run.events("fault")) == 1


@full
def test_one_that_cannot_be_made_refuses_joiners_and_resumes(launch, tmp_path):
    change = "layers[1] = torch.nn.Tanh(); layers[1].register_forward_hook(lambda *_: None)"
    script = replacing(change, kills=[5], folder=str(tmp_path / "saved"))
    run = launch(script, ranks=2, flags="--on-failure repair").finish()
    assert "the loop has put Tanh() at model.module.1" in run.events("fault")[1]["message"]
    (alert,) = alerts(run, "state_missing")
    assert alert.startswith("joiners and resumes will be refused, since the loop has put Tanh()")
    assert "make that module before the loop" in the_one_error(launch(script, ranks=1))
    mended = script.replace("job = reknit", "tanh = torch.nn.Tanh(); job = reknit")
    assert launch(mended, ranks=1).finish().event("resumed")["step"] == 8


@full
def test_a_change_on_one_rank_is_a_difference_of_the_replicas(launch):
    script = replacing("layers[1] = torch.nn.Tanh() if job.seat else torch.nn.Sigmoid()")
    (alert,) = alerts(launch(script, ranks=2).finish(), "replicas_differ")
    assert "the module model.module.1 is Sigmoid() on rank 0, but Tanh() on rank 1" in alert


@full
def test_a_framework_that_restarts_has_the_module_again(launch):
    script = """
        import json, os, pathlib, sys, lightning, torch
        from lightning.pytorch.demos.boring_classes import BoringModel

        class Changing(BoringModel):
            def on_train_batch_start(self, batch, number):
                if self.global_step == 2:
                    self.layer[1] = torch.nn.Tanh()
                if (self.global_step, self.global_rank) == (4, 1) and not mark.exists():
                    mark.touch()
                    os.kill(os.getpid(), 9)

        lightning.seed_everything(0)
        model, mark = Changing(), pathlib.Path(sys.argv[1])
        model.layer = torch.nn.Sequential(model.layer, torch.nn.Identity())
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
        lightning.Trainer(max_steps=8, enable_progress_bar=False, **options).fit(model)
        print(json.dumps({"weights": model.layer[0].bias.tolist()}), flush=True)
    """
    flags = "--adapter lightning --on-failure restart"
    calm, faulty = (launch(script, it, ranks=2, flags=flags).finish() for it in (".", "died"))
    assert weights(faulty) == weights(calm) and faulty.actions() == ["restart"]


COUNTING = """
    import json, os, pathlib, lightning, torch, torchmetrics
    from lightning.pytorch.demos.boring_classes import BoringModel

    def add(parts):
        return parts.sum()

    class Own(torchmetrics.SumMetric):
        def __init__(self):
            super().__init__()
            self.add_state("sum_value", torch.tensor(0.0), dist_reduce_fx=add)

    class Counting(BoringModel):
        def on_train_epoch_start(self):
            self.steps = {each_epoch}

        def training_step(self, batch, number):
            if not hasattr(self, "most"):
                self.most = {once}
            self.steps.update(1 + self.global_rank)
            self.most.update(10 * self.global_rank - self.global_step)
            self.log("most", self.most, on_step=False, on_epoch=True)
            self.trainer.strategy.barrier()  # So that the survivor has come as far.
            if (self.global_step, self.global_rank) == ({fatal}, 1) and not os.path.exists("died"):
                pathlib.Path("died").touch()
                os.kill(os.getpid(), 9)
            return super().training_step(batch, number)

        def on_train_epoch_end(self):
            sum, most = self.steps.compute(), self.trainer.callback_metrics["most"]
            print(json.dumps(dict(sum=sum.item(), most=most.item())), flush=True)

    model = Counting()
    {set_up}
    options = dict(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    limits = dict(max_epochs=2, limit_train_batches=4, limit_val_batches=0)
    lightning.Trainer(enable_progress_bar=False, **options, **limits).fit(model)
"""


def count(launch, action, each_epoch, once="torchmetrics.MaxMetric()", set_up="", fatal=6):
    script = COUNTING.format(each_epoch=each_epoch, once=once, set_up=set_up, fatal=fatal)
    return launch(script, ranks=2, flags=f"--adapter lightning --on-failure {action}")


@full
@pytest.mark.parametrize(
    ("action", "each_epoch", "set_up", "fatal"),
    [
        ("repair", "torchmetrics.SumMetric()", "", 0),
        ("repair", "torchmetrics.SumMetric()", "", 6),
        ("restart", "torchmetrics.SumMetric()", "", 6),
        ("repair", "Own()", "model.steps = Own()", 6),
    ],
)
def test_a_metric_that_a_hook_makes_counts_each_step_once(
    launch, action, each_epoch, set_up, fatal
):
    run = count(launch, action, each_epoch, set_up=set_up, fatal=fatal).finish()
    printed = sorted((it["most"], it["sum"]) for it in run.printed())
    assert printed == [(6, 12)] * 2 + [(10, 12)] * 2
    assert run.actions() == [action]


@full
def test_a_logged_metric_that_no_joiner_can_make_is_named(launch):
    run = count(launch, "repair", "torchmetrics.SumMetric()", once="Own()").finish(2)
    assert "a hook has made the metric most" in run.stderr and "make it in __init__" in run.stderr


@full
def test_a_metric_that_cannot_be_made_keeps_no_joiner_out():
    import torchmetrics

    donor, joiner = Worker(0), Worker(1)
    unknown = type("Unknown", (torchmetrics.MeanMetric,), {})
    donor.model.wrapper = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
    donor.model.wrapper.inner = Apply(lambda x: x)
    donor.model.late, donor.model.usual = unknown(), torchmetrics.MeanMetric()
    assert donor.state.replaced_modules.obstacle() is None
    described = donor.state.replaced_modules.state_dict()
    unknown.__qualname__ = "NotImportedYet"
    joiner.state.replaced_modules.load_state_dict(described)
    made = dict(joiner.model.named_children()).keys() & {"wrapper", "late", "usual"}
    assert made == {"usual"} and joiner.model.usual(torch.tensor([1.0, 3.0])) == 2
