"""What counts as the state of a fit."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from reknit._state._attributes import AllBut, Only
from reknit._state._forgotten import Sendable

from ._names import Names


def tensors(trainer: Any) -> dict[str, Any]:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    schedulers = (Sendable(config.scheduler) for config in trainer.lr_scheduler_configs)
    return {
        "model": trainer.strategy.model,
        **{f"optimizer {at}": it for at, it in enumerate(trainer.optimizers)},
        **{f"scheduler {at}": it for at, it in enumerate(schedulers)},
        **({"scaler": scaler} if scaler else {}),
    }


def attributes(names: Names, trainer: Any, callbacks: dict[str, Any]) -> dict[str, object]:
    own = trainer.fit_loop.epoch_loop
    # Among them are addresses in this process.
    lightnings = vars(names.module("core").LightningModule()).keys()
    return {
        "trainer": Only(trainer, ("should_stop", "accumulate_grad_batches")),
        "module": AllBut(trainer.lightning_module, lightnings - {"_current_fx_name"}),
        "epoch": Only(own, ("_batches_that_stepped",)),
        "validation": Only(own.val_loop, ("_has_run", "_seen_batches_per_dataloader")),
        "logging": Only(trainer._logger_connector, ("_current_fx", "_first_loop_iter")),
        **dict(_counters(trainer.fit_loop, "fit")),
        **callbacks,
    }


def _counters(owner: Any, path: str) -> Iterator[tuple[str, Any]]:
    """All that a loop and its inner loops count in."""
    for name, it in vars(owner).items():
        is_a_counter = dataclasses.is_dataclass(it) and name != "trainer"
        if is_a_counter:
            yield f"{path}.{name}", Only(it, list(vars(it)))
        if is_a_counter or hasattr(type(it), "on_iteration_done"):
            yield from _counters(it, f"{path}.{name}")


class Declared:
    """A callback's or a data module's own account of its state, for a joiner alone."""

    def __init__(self, target: Any) -> None:
        self.state_dict, self.load_state_dict = target.state_dict, target.load_state_dict

    def keep(self) -> None:
        """Its attributes go back by themselves."""

    def restore(self, kept: None) -> None:
        pass


class Switches:
    """What Lightning sets for the length of a call, and does not set back after an exception."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def keep(self) -> Any:
        trainer = self._trainer
        syncs = getattr(trainer.strategy.model, "require_backward_grad_sync", None)
        return trainer.state.stage, trainer.lightning_module.forward, syncs

    def restore(self, kept: Any) -> None:
        trainer = self._trainer
        trainer.state.stage, trainer.lightning_module.forward, syncs = kept
        if syncs is not None:
            trainer.strategy.model.require_backward_grad_sync = syncs

    def state_dict(self) -> None:
        """At an edge they are as set-up has left them."""

    def load_state_dict(self, state: None) -> None:
        pass
