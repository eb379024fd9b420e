"""Runs the Trainer's passes over the data as rounds. Its set-up and its ending stay its own."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import time
import types
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from reknit._adapters import _accelerate
from reknit._adapters._rank_zero import RankZero, by_name
from reknit._basics import _progress
from reknit._basics._swaps import swapped
from reknit._data._passes import Place, Window
from reknit._distributed import _accelerate as accelerate_state
from reknit._distributed import _mesh, _session
from reknit._loop._framework_loop import FrameworkLoop
from reknit._loop._framework_rounds import FrameworkStep
from reknit._state._attributes import AllBut
from reknit._state._forgotten import Sendable

from . import _evaluation
from ._checkpoints import Checkpoints
from ._position import Position

_DATA = "train_dataset", "eval_dataset", "_eval_dataloaders"


class _NoPasses:
    """The number of epochs, for a loop that must find none left, and for the log before it."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __index__(self) -> int:
        return 0

    def __format__(self, form: str) -> str:
        return format(self.count, form)


def _only_shows(callback: object) -> bool:
    """Bars and loggers have no state that a step could undo."""
    kind = type(callback)
    is_a_bar = kind.__name__.endswith(("ProgressCallback", "PrinterCallback"))
    return is_a_bar or kind.__module__.startswith("transformers.integrations")


class Training:
    def __init__(self, module: ModuleType, trainer: Any, ignored_keys: Any) -> None:
        self._module, self._trainer, self._ignored_keys = module, trainer, ignored_keys
        self._args, self._handler = trainer.args, trainer.callback_handler
        self._seats, self._resumed_from = _mesh.layout().replicas, None
        self._stack, self._epoch, self._is_main = contextlib.ExitStack(), -1, False

    @contextlib.contextmanager
    def in_place_of_the_loop(self) -> Iterator[None]:
        """The rounds run when the Trainer has called its callbacks' ``on_train_begin``."""
        trainer = self._trainer
        make_loader, plan = trainer.get_train_dataloader, trainer.set_initial_training_values
        load, begin = trainer._load_optimizer_and_scheduler, self._handler.on_train_begin
        self._take_rank_zeros_settings()

        def get_train_dataloader() -> Any:
            """It has the length of the full size, in a job that starts below that too."""
            with accelerate_state.counting(self._seats):
                return make_loader()

        def set_initial_training_values(*args: Any) -> tuple[Any, ...]:
            passes, *rest = plan(*args)
            return _NoPasses(passes), *rest

        def load_optimizer(checkpoint: Any) -> None:
            self._resumed_from = checkpoint
            load(checkpoint)

        def on_train_begin(args: Any, state: Any, control: Any) -> Any:
            state.num_train_epochs = state.num_train_epochs.count
            trainer.control = begin(args, state, control)
            self._open()
            self._run()
            # The Trainer would evaluate next, as it believes that it has yet to start.
            self._stack.enter_context(swapped(args, eval_on_start=False))
            return trainer.control

        with (
            swapped(
                trainer,
                get_train_dataloader=get_train_dataloader,
                set_initial_training_values=set_initial_training_values,
                _load_optimizer_and_scheduler=load_optimizer,
                store_flos=lambda: None,  # The steps' votes carry them.
            ),
            swapped(self._handler, on_train_begin=on_train_begin),
            self._stack,
        ):
            yield

    def _take_rank_zeros_settings(self) -> None:
        """A folder's name may hold the time, and a later rank 0 must go on in the same one."""
        args = self._args
        logs = vars(args).get("logging_dir")
        if not logs:
            boards = importlib.import_module("transformers.integrations.integration_utils")
            logs = os.path.join(args.output_dir, boards.default_logdir())
        dist.broadcast_object_list(first := [args.output_dir, args.seed, logs])
        args.output_dir, self._seed, logs = first
        for holder in (args, *filter(_only_shows, self._handler.callbacks)):
            if "logging_dir" in vars(holder) and (holder is args or holder.logging_dir is None):
                holder.logging_dir = logs

    def _open(self) -> None:
        trainer, args = self._trainer, self._args
        self._began = time.time()
        self._data = _accelerate.passes_of(self._handler.train_dataloader, self._seats, self._seed)
        shape = [self._seats, self._data.length, args.gradient_accumulation_steps]
        self._at = Position(trainer, shape)
        checkpoints = Checkpoints(self._module, trainer, self._at)
        callbacks = by_name(self._handler.callbacks)
        self._rank_zero, self._control = RankZero(callbacks), trainer.control
        stateful = {name: it for name, it in callbacks.items() if not _only_shows(it)}
        state = {
            "model": trainer.model_wrapped,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "scheduler": Sendable(trainer.lr_scheduler),
            **({"scaler": trainer.accelerator.scaler} if trainer.accelerator.scaler else {}),
        }
        own = {
            "trainer": AllBut(trainer, _DATA),
            "state": trainer.state,
            "control": trainer.control,
        }
        # The mean loss that `train` gives is of all steps since then, through restarts too.
        own["run"] = self._run_began = types.SimpleNamespace(step=None)
        self._loop = loop = FrameworkLoop(
            state,
            {"position": self._at, **own, **stateful},
            seed=self._seed,
            folder=args.output_dir,
            save=checkpoints.save_alone,
        )
        if self._resumed_from:
            self._at.resume(trainer, self._resumed_from)
        self._stack.enter_context(checkpoints.published_whole(loop))
        self._stack.enter_context(self._with_one_control())
        self._stack.enter_context(_evaluation.as_at_full_size(trainer, self._seats))
        if self._data.not_elastic:
            loop.needs_all_ranks(self._data.not_elastic)
        counts_tokens = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
        if counts_tokens and not args.average_tokens_across_devices and self._seats > 1:
            loop.needs_all_ranks("average_tokens_across_devices is off")
        self._is_main = dist.get_rank() == 0 and not _session.is_joiner()
        loop.open(
            trainer.state.global_step,
            bool(self._resumed_from),
            max_steps=trainer.state.max_steps,
            **{"seats, length of the data and accumulation": shape},
        )
        if self._run_began.step is None:
            self._run_began.step = trainer.state.global_step

    def _with_one_control(self) -> contextlib.AbstractContextManager[None]:
        """A callback may give a new one back, but it is the first that is state."""
        usual, control = self._handler.call_event, self._control

        def call_event(event: str, *args: Any, **options: Any) -> Any:
            _progress.current().beat()
            vars(control).update(vars(usual(event, *args, **options)))
            return control

        return swapped(self._handler, call_event=call_event)

    def _call(self, event: str) -> None:
        getattr(self._handler, event)(self._args, self._trainer.state, self._control)

    def _run(self) -> None:
        trainer, at, control = self._trainer, self._at, self._control

        def is_over() -> bool:
            state = trainer.state
            is_done = (
                at.pass_index >= state.num_train_epochs or state.global_step >= state.max_steps
            )
            return at.stage == "pass" and (control.should_training_stop or is_done)

        try:
            while self._loop.begin(is_over):
                self._follow_rank()
                stops = control.should_epoch_stop or control.should_training_stop
                if at.stage == "step" and not (stops or at.ends_pass):
                    self._step()
                    continue
                name, work = {
                    "start": ("first evaluation", self._evaluate_first),
                    "pass": ("start of an epoch", self._begin_pass),
                    "after step": ("logging, evaluation and saving", self._end_step),
                    "step": ("end of an epoch", self._end_pass),
                }[at.stage]
                with self._loop.phase(name):
                    work()
        finally:
            self._data.close()
        self._follow_rank()
        trainer._total_loss_scalar += at.loss
        trainer._initial_global_step = self._run_began.step

    def _follow_rank(self) -> None:
        trainer, member = self._trainer, self._loop.member
        if member.epoch == self._epoch:
            return
        self._epoch, was_main, self._is_main = member.epoch, self._is_main, member.rank == 0
        trainer.state.is_world_process_zero = self._is_main
        trainer.state.is_local_process_zero = self._is_main or trainer.is_local_process_zero()
        vars(trainer).pop("_eval_dataloaders", None)
        if was_main or not self._is_main:
            return
        for callback in self._rank_zero.not_set_up():
            with RankZero.setting_up(callback), swapped(self._handler, callbacks=[callback]):
                self._handler.call_event("on_train_begin", self._args, trainer.state, self._control)
        if not _session.is_joiner():
            # A tracker such as Weights & Biases then starts its run at the next log.
            for callback in filter(_only_shows, self._handler.callbacks):
                if getattr(callback, "_initialized", False):
                    callback._initialized = False

    def _evaluate_first(self) -> None:
        self._at.stage = "pass"
        self._trainer._evaluate(None, self._ignored_keys, skip_scheduler=True)

    def _begin_pass(self) -> None:
        self._at.stage = "step"
        self._call("on_epoch_begin")

    def _end_step(self) -> None:
        self._at.stage = "step"
        self._call("on_step_end")
        self._log_evaluate_and_save()

    def _end_pass(self) -> None:
        at, index = self._at, self._at.pass_index
        at.stage = "pass"
        if at.ends_pass or self._control.should_epoch_stop:
            at.pass_index, at.start, at.ends_pass = index + 1, 0, False
        self._call("on_epoch_end")
        self._log_evaluate_and_save(index)

    def _log_evaluate_and_save(self, pass_index: int | None = None) -> None:
        trainer, at, control = self._trainer, self._at, self._control
        loss = torch.tensor(at.loss, device=self._args.device if control.should_log else "cpu")
        if control.should_log and trainer.state.global_step > trainer._globalstep_last_logged:
            at.loss = 0.0
        trainer._maybe_log_save_evaluate(
            loss,
            at.grad_norm,
            trainer.model_wrapped,
            None,
            at.pass_index if pass_index is None else pass_index,
            self._ignored_keys,
            self._began,
            learning_rate=at.learning_rate,
        )

    def _step(self) -> None:
        trainer, at, loop = self._trainer, self._at, self._loop
        with loop.step() as step:
            place = Place(at.pass_index, at.start)
            with loop.at_any_size():
                size = self._args.gradient_accumulation_steps
                window = self._data.window(place, size, loop.member)
                batches, items = trainer.get_batch_samples(
                    iter(window.batches), len(window.batches), self._args.device
                )
            if not window.size:
                at.ends_pass, self._control.should_training_stop = True, not at.start
                return step.skip()
            trainer.current_gradient_accumulation_steps = window.size
            self._call("on_step_begin")
            with self._as_at_full_size(window):
                for number, _ in enumerate(step.shards(window.size * window.seats), 1):
                    self._micro_batch(step, batches, items, number)
            at.grad_norm = self._clip()
            self._call("on_pre_optimizer_step")
            step.commit()
            self._update(step.means, window)

    @contextlib.contextmanager
    def _as_at_full_size(self, window: Window) -> Iterator[None]:
        """The Trainer scales each loss as ever. DDP then averages over the ranks that there are."""
        accelerator, share = self._trainer.accelerator, self._loop.member.ranks / window.seats
        backward, gather = accelerator.backward, accelerator.gather_for_metrics

        def gather_for_metrics(data: Any, *args: Any, **options: Any) -> Any:
            """Ranks whose shares differ do not come here equally often."""
            if share != 1:
                return torch.atleast_1d(data) if isinstance(data, torch.Tensor) else data
            with self._loop.at_any_size():
                return gather(data, *args, **options)

        with (
            accelerate_state.counting(window.seats),
            swapped(
                accelerator,
                backward=lambda loss, **options: backward(loss * share, **options),
                gather_for_metrics=gather_for_metrics,
            ),
        ):
            yield

    def _micro_batch(
        self, step: FrameworkStep, batches: list[Any], items: Any, number: int
    ) -> None:
        trainer, inputs, is_last = self._trainer, batches[number - 1], number == len(batches)
        trainer.accelerator.gradient_state._set_sync_gradients(is_last)
        step.mean("loss", trainer.training_step(trainer.model_wrapped, inputs, items))
        step.mean("flos", float(trainer.floating_point_ops(inputs)))
        step.mean("tokens", self._tokens_in(inputs))
        # As often at any size.
        if number < trainer.current_gradient_accumulation_steps:
            self._call("on_substep_end")

    def _tokens_in(self, inputs: Any) -> Any:
        trainer, counted = self._trainer, self._args.include_num_input_tokens_seen
        name = getattr(trainer.model, "main_input_name", "input_ids")
        if counted in ("no", False) or name not in inputs:
            return 0
        padding = getattr(trainer.processing_class, "pad_token_id", None)
        if counted == "non_padding" and "attention_mask" in inputs:
            return inputs["attention_mask"].sum()
        if counted == "non_padding" and padding is not None:
            return (inputs[name] != padding).sum()
        return inputs[name].numel()

    def _clip(self) -> Any:
        trainer, limit = self._trainer, self._args.max_grad_norm or 0
        model = trainer.model_wrapped
        if hasattr(trainer, "_get_grad_norm"):
            norm = trainer._clip_grad_norm(model) if limit > 0 else None
            return trainer._get_grad_norm(model, grad_norm=norm)
        return trainer.accelerator.clip_grad_norm_(model.parameters(), limit) if limit > 0 else None

    def _update(self, means: dict[str, float], window: Window) -> None:
        """It has committed, so no fault can come between."""
        trainer, at, state = self._trainer, self._at, self._trainer.state
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        at.learning_rate = trainer._get_learning_rate()
        by_metric = (
            torch.optim.lr_scheduler.ReduceLROnPlateau,
            getattr(self._module, "GreedyLR", ()),
        )
        is_skipped = trainer.accelerator.optimizer_step_was_skipped
        if not (is_skipped or isinstance(trainer.lr_scheduler, by_metric)):
            trainer.lr_scheduler.step()
        trainer.model_wrapped.zero_grad()
        loss, shards = means["loss"] * window.size, window.size * window.seats
        if self._args.logging_nan_inf_filter and not math.isfinite(loss):
            loss = at.loss / (1 + state.global_step - trainer._globalstep_last_logged)
        at.loss, at.start = at.loss + loss, at.start + window.size
        at.stage, at.ends_pass = "after step", window.ends_pass
        state.total_flos += means["flos"] * shards
        state.num_input_tokens_seen += round(means["tokens"] * shards)
        state.global_step += 1
        length = self._data.length or state.max_steps * self._args.gradient_accumulation_steps
        state.epoch = at.pass_index + at.start / length
