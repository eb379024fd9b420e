"""The agent and the runner as separate processes."""

import signal

from harness import REKNIT, kill
from training import Trained, at, train


def steps_done(run):
    return max((path.read_text().count("\n") for path in run.folder.glob("diary-*")), default=0)


def test_training_goes_on_while_the_agent_crashes_and_comes_back(launch, agent, fault_free):
    first = agent()
    run = train(launch, "repair", flags=agent.flag, steps=None, kills=[at("forward", 3, 1)])
    run.event("recovered")
    kill(first.process.pid)
    run.event("agent_lost")
    done = steps_done(run)
    run.until(lambda: steps_done(run) > done + 10, "steps without an agent")
    second = agent()
    run.event("agent_back")
    second.process.terminate()
    second.finish()
    run.event("agent_lost", 2)
    kill(run.pid(0))
    third = agent()
    run.event("recovered", 2)
    (run.folder / "stop").touch()

    trained = Trained(run.finish())
    trained.assert_survivors_went_on(kills=2)
    assert all(fault["pid"] for fault in run.events("fault"))
    trained.assert_equals(fault_free(steps=trained.steps))
    assert [plan["epoch"] for plan in run.events("plan")] == [0, 1, 2, 3, 4]
    assert third.event("ended")["outcome"] == "succeeded"


PAUSE = "import os, signal\nprint('up', os.environ['TORCHELASTIC_MAX_RESTARTS'])\nsignal.pause()\n"


def test_a_runner_waits_for_its_agent_and_takes_its_policy(launch, agent):
    run = launch(PAUSE, ranks=1, flags=agent.flag)
    run.event("started")
    agent()
    run.said("up 1")
    assert "it serves another job" in launch(PAUSE, flags=agent.flag).finish(2).stderr
    assert (
        "another agent listens there"
        in launch.command(REKNIT, "agent", "--config", agent.config).finish(2).stderr
    )
    validate = [REKNIT, "agent", "--config", agent.config, "--validate"]
    launch.command(*validate).finish()
    for flag, wrong in ("--node-timeout", "soon"), ("--kernel-log", "/missing"):
        assert flag in launch.command(*validate, flag, wrong).finish(2).stderr
    kill(run.pid(0))
    run.said("up 1", 2)
    run.process.send_signal(signal.SIGINT)
    run.finish(75)


def test_a_runner_whose_agent_stays_away_ends_at_its_deadline(launch, agent):
    only = agent()
    run = launch(PAUSE, flags=f"{agent.flag} --agent-timeout 2s")
    run.said("up", 4)
    kill(only.process.pid)
    assert "error: no agent has answered at" in run.finish(1).stderr
