"""Runs Lightning's fit loop as rounds, out of that loop's own parts."""

from __future__ import annotations

import contextlib
import os
import time
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from reknit._adapters import _fallback
from reknit._adapters._rank_zero import by_name
from reknit._basics import _progress
from reknit._basics._swaps import swapped
from reknit._data._passes import Indexed, Iterated, Place, Window, can_be_indexed
from reknit._distributed import _mesh, _session
from reknit._loop._framework_loop import FrameworkLoop
from reknit._loop._framework_rounds import FrameworkStep

from . import _state
from ._checkpoints import Checkpoints
from ._metrics import Metrics
from ._names import Names
from ._ranks import Ranks


class Fitting:
    def __init__(self, names: Names, trainer: Any) -> None:
        self._names, self._trainer, self._fit = names, trainer, trainer.fit_loop
        self._pass, self._hooks = trainer.fit_loop.epoch_loop, names.module("trainer.call")
        self._seats, self._stack = _mesh.layout().replicas, contextlib.ExitStack()
        self._at = types.SimpleNamespace(stage="pass", is_over=False, versions=None)
        self._at.began = time.time()
        # No rank could save such a model alone, so a fit has only Lightning's own checkpoints.
        self._is_sharded = names.is_sharded(trainer.strategy)
        self._ranks = Ranks(names, trainer)
        self._checkpoints = Checkpoints(names, trainer, self._at)
        # The rank's last micro-batch, which the hooks after an update are given.
        self._last: tuple[int, Any] | None = None

    @contextlib.contextmanager
    def in_place_of_the_loop(self) -> Iterator[None]:
        trainer, check = self._trainer, self._trainer._run_sanity_check
        self._own_loop = self._fit.run

        def run_sanity_check() -> None:
            """A joiner must make just the calls that the founders made, who may have resumed."""
            if trainer.enable_validation:
                trainer.validating = True
                self._pass.val_loop.setup_data()
                trainer.training = True
            if not _session.is_joiner():
                check()

        with (
            swapped(trainer, _run_sanity_check=run_sanity_check),
            swapped(self._fit, run=self._run),
            self._ranks.in_set_up(),
            self._checkpoints.reading(),
            self._stack,
        ):
            yield

    def _run(self) -> None:
        trainer, fit, at = self._trainer, self._fit, self._at
        objects = trainer.lightning_module, *trainer.optimizers
        if what := _fallback.own_state(*objects, may_be_sharded=self._is_sharded):
            _fallback.announce(what)
            return self._own_loop()  # type: ignore[no-any-return]
        self._open()
        try:
            while self._begin():
                if at.stage == "step" and not self._pass.done:
                    self._step()
                    continue
                name, work = {
                    "pass": ("start of an epoch", self._begin_pass),
                    "after step": ("logging and saving", self._end_step),
                    "validation": ("validation", self._validate),
                }.get(at.stage, ("end of an epoch", self._end_pass))
                with self._loop.phase(name):
                    work()
        finally:
            self._data.close()
        fit.on_run_end()

    def _begin(self) -> bool:
        def keep_gradients() -> None:
            """The hooks after a step may read them, in a joiner too."""
            are_read = self._at.stage == "after step"
            self._loop.keep_gradients(self._trainer.optimizers if are_read else None)

        keep_gradients()
        goes_on = self._loop.begin(lambda: self._at.is_over)
        keep_gradients()
        self._ranks.follow(self._loop.member)
        self._metrics.take_seat()
        return goes_on

    def _open(self) -> None:
        trainer, fit, at = self._trainer, self._fit, self._at
        module = trainer.lightning_module
        # reknit saves on SIGTERM, from wherever the loop is.
        if not self._is_sharded:
            trainer._signal_connector.teardown()
        dist.broadcast_object_list(first := [int(os.environ.get("PL_GLOBAL_SEED", 0))])
        self._data = self._passes(seed := first[0])
        torch.set_grad_enabled(True)
        fit.on_run_start()
        self._ranks.end_set_up(at)
        self._metrics = Metrics(self._names, trainer)
        bar = self._names.module("callbacks").ProgressBar
        callbacks = by_name(it for it in trainer.callbacks if not isinstance(it, bar))
        evaluates_again = any(isinstance(it, torch.optim.LBFGS) for it in trainer.optimizers)
        self._commits_at_end = evaluates_again or not module.automatic_optimization
        self._loop = loop = FrameworkLoop(
            _state.tensors(trainer),
            {"position": at, **_state.attributes(self._names, trainer, callbacks)},
            seed=seed,
            commit="end" if self._commits_at_end else "call",
            folder=None if self._is_sharded else self._checkpoints.folder(),
            save=None if self._is_sharded else self._checkpoints.save_alone,
        )
        # A timer's attributes are readings of its own process's clock.
        declared = {name: it for name, it in callbacks.items() if hasattr(it, "time_elapsed")}
        for name, it in (declared | {"data module": trainer.datamodule}).items():
            if it is not None:
                loop.add_part(name, _state.Declared(it))
        loop.add_part("switches", _state.Switches(trainer))
        self._metrics.join(loop)
        start = self._checkpoints.first_step()
        self._stack.enter_context(self._checkpoints.published_whole(loop, self._metrics))
        self._stack.enter_context(self._ranks.in_the_loop())
        if reason := self._not_elastic():
            loop.needs_all_ranks(reason)
        shape = [self._seats, self._data.length, trainer.max_epochs, trainer.max_steps]
        loop.open(start or 0, start is not None, **{"seats, length of the data and limits": shape})
        self._checkpoints.resume(self._metrics)
        at.is_over = at.stage == "pass" and not _session.is_joiner() and fit.done

    def _passes(self, seed: int) -> Indexed | Iterated:
        fit, set_epoch = self._fit, self._names.of_fabric("utilities.data")._set_sampler_epoch
        # Lightning's own iterator would draw the order of the first pass, and start processes.
        loaders = torch.utils.data.DataLoader
        with swapped(loaders, __iter__=lambda loader: iter(())):
            fit.setup_data()
        combined = fit._combined_loader

        def set_pass(index: int) -> None:
            for loader in combined.flattened:
                set_epoch(loader, index)

        if not can_be_indexed(combined.iterables):
            return Iterated(_Batches(combined, fit.max_batches), set_pass, is_collective=False)
        data = Indexed(combined.iterables, set_pass, self._seats, seed)
        data.length = min(fit.max_batches, len(combined.iterables))
        return data

    def _not_elastic(self) -> str | None:
        trainer, every = self._trainer, self._trainer.val_check_batch
        is_whole = every == self._fit.max_batches and trainer.check_val_every_n_epoch
        if self._commits_at_end:
            return "the module makes its own updates"
        if trainer.enable_validation and not is_whole and every % trainer.accumulate_grad_batches:
            return "val_check_interval is no multiple of accumulate_grad_batches"
        return self._data.not_elastic

    def _begin_pass(self) -> None:
        self._at.stage = "step"
        self._fit.on_advance_start()
        self._pass.reset()

    def _end_pass(self) -> None:
        self._at.stage = "pass"
        self._fit.on_advance_end()
        self._at.is_over = self._fit.done

    def _window(self, start: int, size: int) -> Window:
        place = Place(self._fit.epoch_progress.current.processed, start)
        with self._loop.at_any_size():
            return self._data.window(place, size, self._loop.member)

    def _step(self) -> None:
        trainer, progress, loop = self._trainer, self._pass.batch_progress, self._loop
        with loop.step() as step:
            size = trainer.accumulate_grad_batches
            window = self._window(progress.current.ready, size - progress.current.ready % size)
            if not window.size:
                self._at.stage = "end of pass"
                return step.skip()
            self._before = progress.state_dict()
            for number, shard in enumerate(step.shards(window.size * window.seats)):
                self._count(window, shard.index % window.size)
                if not self._micro_batch(step, window, number):
                    self._at.stage = "end of pass"
                    return step.skip()
            self._at.stage = "after step"

    def _count(self, window: Window, at: int, is_processed: bool = False) -> None:
        """Has the counters stand at that micro-batch of a seat's window."""
        progress = self._pass.batch_progress
        progress.load_state_dict(self._before)
        progress.increment_by(at, is_last_batch=window.ends_pass and at == window.size - 1)
        progress.increment_ready()
        if is_processed:
            progress.increment_started()
            progress.increment_processed()

    def _micro_batch(self, step: FrameworkStep, window: Window, number: int) -> bool:
        """False if the module asks to leave the rest of the epoch out."""
        trainer, own, hooks = self._trainer, self._pass, self._hooks
        batch, is_last = self._on_device(window.batches[number]), number == len(window.batches) - 1
        trainer._logger_connector.on_batch_start(batch)
        given = "on_train_batch_start", batch, own.batch_idx
        hooks._call_callback_hooks(trainer, *given)
        answer = hooks._call_lightning_module_hook(trainer, *given)
        hooks._call_strategy_hook(trainer, *given)
        if answer == -1:
            own.batch_progress.increment_processed()
            own.batch_progress.is_last_batch = True
            self._update_schedulers()
            return False
        own.batch_progress.increment_started()
        arguments = own._build_kwargs({}, batch, own.batch_idx)
        is_short = self._loop.member.ranks != window.seats
        with (
            trainer.profiler.profile("run_training_batch"),
            swapped(own, _should_accumulate=lambda: not is_last),
            self._metrics.logging_in_a_step(is_short),
        ):
            if trainer.lightning_module.automatic_optimization:
                self._optimize(step, window, number, arguments)
            else:
                self._metrics.outputs = own.manual_optimization.run(arguments)
            if is_last:
                self._count(window, window.size - 1, is_processed=True)
                self._last = self._loop.index + self._commits_at_end, batch
                self._update_schedulers()
            # Hooks after a batch, as for an average of the weights, run as often at any size.
            elif number < window.size - 1:
                self._count(window, number, is_processed=True)
                self._end_batch(batch)
                if not is_short:
                    own.on_advance_end(self._fit._data_fetcher)
        return True

    def _on_device(self, batch: Any) -> Any:
        trainer = self._trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return self._hooks._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)

    def _optimize(self, step: FrameworkStep, window: Window, number: int, arguments: Any) -> None:
        """The optimizer calls the closure, so the step commits from inside that."""
        trainer, own = self._trainer, self._pass.automatic_optimization
        optimizer, plugin = trainer.optimizers[0], trainer.precision_plugin
        closure = own._make_closure(arguments, optimizer, 0)
        backward, clip = closure._backward_fn, plugin._after_closure
        share = self._loop.member.ranks / window.seats
        closure._backward_fn = backward and (lambda loss: backward(loss * share))
        clear = closure._zero_grad_fn
        closure._zero_grad_fn = None if number or not clear else lambda: self._clear(optimizer)

        def note_outputs() -> None:
            result = closure._result
            self._metrics.outputs = result.asdict() if result and result.loss is not None else {}

        def clip_and_commit(*args: Any) -> None:
            clip(*args)
            if not (self._commits_at_end or step.committed):
                note_outputs()
                step.commit()

        if number < len(window.batches) - 1:
            closure()
        else:
            with swapped(plugin, _after_closure=clip_and_commit):
                own._optimizer_step(self._pass.batch_idx, closure)
        note_outputs()

    def _clear(self, optimizer: Any) -> None:
        own = self._pass.automatic_optimization
        own._on_before_zero_grad(optimizer)
        own._optimizer_zero_grad(self._pass.batch_idx, optimizer)

    def _update_schedulers(self) -> None:
        self._pass.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._pass._num_ready_batches_reached():
            self._pass.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _end_batch(self, batch: Any) -> None:
        trainer, own = self._trainer, self._pass
        given = "on_train_batch_end", self._metrics.outputs, batch, own.batch_idx
        self._hooks._call_callback_hooks(trainer, *given)
        self._hooks._call_lightning_module_hook(trainer, *given)
        trainer._logger_connector.on_batch_end()
        own.batch_progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()

    def _end_step(self) -> None:
        self._at.stage, own = "validation", self._pass
        if self._last is None or self._last[0] != self._loop.index:
            batch = self._window(own.batch_idx, 1).batches[-1]
            self._last = self._loop.index, self._on_device(batch)
        results = own._results
        results.batch, results.batch_size = self._last[1], None
        self._end_batch(self._last[1])
        # A validation is a round of its own, so that a fault in it repeats nothing else.
        if not own._should_check_val_fx(self._fit._data_fetcher):
            self._validate()

    def _validate(self) -> None:
        self._at.stage = "step"
        usual = self._pass.val_loop._evaluation_step

        def evaluation_step(*args: Any) -> None:
            _progress.current().beat()
            usual(*args)

        with swapped(self._pass.val_loop, _evaluation_step=evaluation_step):
            self._pass.on_advance_end(self._fit._data_fetcher)


class _Batches:
    """A CombinedLoader's, without their numbers."""

    def __init__(self, combined: Any, length: float) -> None:
        self._combined, self._length = combined, length

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, *_ in self._combined)

    def __len__(self) -> int:
        if self._length == float("inf"):
            raise TypeError("the loader has no length")
        return int(self._length)
