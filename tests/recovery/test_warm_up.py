"""A joiner compiles before it enters."""

import pytest

from small_jobs import job, weights


@pytest.mark.parametrize(
    "compiles",
    [
        "model = DDP(torch.compile(net, backend=backend))",
        pytest.param("model = torch.compile(DDP(net), backend=backend)", marks=pytest.mark.full),
        pytest.param("net.compile(backend=backend); model = DDP(net)", marks=pytest.mark.full),
    ],
)
def test_a_joiner_compiles_while_the_others_train(launch, compiles):
    def train(fault):
        script = job(f"""
            def backend(graph, _inputs):
                print(json.dumps({{"joiner": reknit.is_joiner(), "in step": step is not None}}))
                return graph

            step = None
            class Net(torch.nn.Sequential):
                def forward(self, x):
                    return self[1](self[0](x))

            net = Net(model.module, torch.nn.BatchNorm1d(1))
            {compiles}
            for step in reknit.Job({{"net": net, "optimizer": optimizer}}).steps(7):
                with step:
                    if step.index == 4:
                        {fault}
                    with torch.autocast("cpu"):
                        work(step)
                    optimizer.step()
            print(json.dumps({{"weights": net[0].weight.tolist()}}))
            """)
        return launch(script, ranks=2, flags="--on-failure repair").finish()

    run = train("die_once(1)")
    compiled = sorted((it["joiner"], it["in step"]) for it in run.printed() if "joiner" in it)
    assert compiled == [(False, True), (False, True), (True, False)]
    assert weights(run) == weights(train("pass"))
