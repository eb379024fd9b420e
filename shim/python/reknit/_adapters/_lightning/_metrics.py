"""What each rank has logged and summed, kept on all ranks, so that it outlives its worker.

Lightning sums an epoch's metrics on each rank apart, and so does torchmetrics. Each round ends with
an exchange of those sums. A joiner goes on from its seat's.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from reknit._basics._swaps import swapped
from reknit._distributed import _session
from reknit._loop._framework_loop import FrameworkLoop
from reknit._native import UsageError
from reknit._state import _codec
from reknit._state._metric_recipes import joined_states
from reknit._torch.tensors import ModuleTree

from ._names import Names

# Of one metric, or of a step's outputs. A larger one is not sent at each step.
MOST_BYTES = 64 << 10
_FIELDS = (
    *("_update_count", "_forward_cache", "_computed", "has_reset"),
    *("_is_synced", "_cache", "_to_sync", "_should_unsync"),
)
_SHOWN = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value[:] if isinstance(value, list) else value


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, (list, tuple)):
        return value.nbytes if isinstance(value, Tensor) else 0
    total = 0
    for item in value:
        # An item costs its description too.
        if (total := total + 64 + _bytes_in(item)) > MOST_BYTES:
            break
    return total


def _sums_of(metric: Any) -> dict[str, Any]:
    held = vars(metric)
    return {name: _copy(held[name]) for name in (*metric._defaults, *_FIELDS) if name in held}


def _empty_lists(metric: Any) -> dict[str, Tensor]:
    """For each list that the ranks join end to end, a tensor of no samples that fits it."""
    held = {name: vars(metric)[name] for name in joined_states(metric) if metric.sync_on_compute}
    firsts = {name: it[0] for name, it in held.items() if isinstance(it, list) and it}
    return {n: it.new_empty(0, *it.shape[1:]) for n, it in firsts.items() if isinstance(it, Tensor)}


class Metrics:
    def __init__(self, names: Names, trainer: Any) -> None:
        self._kinds = names.module("trainer.connectors.logger_connector.result")
        self._trainer, own = trainer, trainer.fit_loop.epoch_loop
        self._results = {"train": own._results, "val": own.val_loop._results}
        self._model = trainer.lightning_module
        self._tree, self._walked, self._found = ModuleTree(), list[Any](), dict[str, Any]()
        # What the rank's last training_step has given.
        self.outputs: Any = None
        # By seat: the epoch, whether it took part in the last round, and its record.
        self._seats: dict[int, tuple[int, bool, str]] = {}
        self._is_new, self._too_large = False, set[str]()

    @property
    def _modules(self) -> dict[str, Any]:
        """The model's metrics, which a hook may make anew for each epoch."""
        if (walked := self._tree.below(self._model)) is not self._walked:
            self._walked, each = walked, self._model.named_modules()
            self._found = {name: it for name, it in each if isinstance(it, self._kinds.Metric)}
        return self._found

    def join(self, loop: FrameworkLoop) -> None:
        self._loop, self._first = loop, self._capture()
        loop.add_part("metrics", self, before_vote=self._exchange)
        # Not `compute` itself, which the results of the sanity check have bound already.
        usual = self._kinds._ResultCollection._get_cache

        @functools.wraps(usual)
        def value_of(result: Any, on_step: bool) -> Any:
            """The ranks' mean count would be rounded down, where their shares have differed."""
            if not on_step and result.is_tensor and result.meta.is_mean_reduction:
                result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)
            return usual(result, on_step)

        self._kinds._ResultCollection._get_cache = staticmethod(value_of)

    def _capture(self) -> dict[str, Any]:
        """In the order of the results, which is that of their collectives."""
        record: dict[str, Any] = {"outputs": self.outputs}
        record |= {f"shown {it}": dict(vars(self._trainer._logger_connector)[it]) for it in _SHOWN}
        record |= {f"module {name}": _sums_of(it) for name, it in self._modules.items()}
        for kind, results in self._results.items():
            for key, it in results.items():
                meta, sync = dict(vars(it.meta)), it.meta.sync
                meta["_sync"] = sync.should, sync.rank_zero_only, sync.group
                meta["reduce_fx"] = it.meta.reduce_fx.__name__
                record[f"{kind} {key}"] = meta, it.is_tensor, _sums_of(it)
        return record

    def _put(self, record: dict[str, Any]) -> None:
        # Lightning remembers the metrics' names by their ids, and an undone try may have made one.
        self._model._metric_attributes = None
        for results in self._results.values():
            results.clear()
            results.dataloader_idx = None
        for key, value in record.items():
            kind, _, name = key.partition(" ")
            if kind == "outputs":
                self.outputs = value
            elif kind == "shown":
                setattr(self._trainer._logger_connector, name, dict(value))
            elif kind == "module" and name in self._modules:
                vars(self._modules[name]).update({key: _copy(it) for key, it in value.items()})
            elif kind in self._results:
                self._results[kind][name] = self._result(*value)

    def _result(self, meta: dict[str, Any], is_tensor: bool, sums: dict[str, Any]) -> Any:
        made, (should, only_rank_zero, group) = self._kinds, meta["_sync"]
        fields = made._Metadata(**meta | {"_sync": None})
        reduce = self._trainer.strategy.reduce
        fields.sync = made._Sync(reduce, should, only_rank_zero, _group=group)
        result = made._ResultMetric(fields, is_tensor).to(self._trainer.strategy.root_device)
        vars(result).update({name: _copy(it) for name, it in sums.items()})
        if not is_tensor:
            if fields.metric_attribute not in self._modules:
                raise UsageError(
                    f"a hook has made the metric {fields.metric_attribute}, which a new worker "
                    "cannot make; make it in __init__"
                )
            result.value = self._modules[fields.metric_attribute]
        return result

    def keep(self) -> Any:
        return self._capture(), self._seats

    def restore(self, kept: Any) -> None:
        record, self._seats = kept
        self._put(record)

    def _record(self) -> str:
        record = self._capture()
        for key in [key for key, value in record.items() if _bytes_in(value) > MOST_BYTES]:
            del record[key]
            if key.startswith("module") and key not in self._too_large:
                self._too_large.add(key)
                self._loop.warn(
                    f"the metric {key.partition(' ')[2]} holds over {MOST_BYTES} bytes, so a lost "
                    "rank's part of it will be missing from that epoch's value"
                )
        record["empty"] = {name: _empty_lists(it) for name, it in self._modules.items()}
        try:
            return json.dumps(_codec.to_json(record, "the metrics"))
        except UsageError:
            loss = self.outputs.get("loss") if isinstance(self.outputs, dict) else None
            return json.dumps(_codec.to_json(record | {"outputs": {"loss": loss}}, "the metrics"))

    def _exchange(self) -> None:
        epoch, told = self._trainer.current_epoch, self._loop.gather(self._record().encode())
        absent = {seat: (it[0], False, it[2]) for seat, it in self._seats.items()}
        self._seats = absent | {seat: (epoch, True, it.decode()) for seat, it in told.items()}

    def state_dict(self) -> list[Any]:
        return [[seat, *it] for seat, it in self._seats.items()]

    def load_state_dict(self, state: list[Any]) -> None:
        self._seats = {seat: (epoch, is_there, record) for seat, epoch, is_there, record in state}
        self._is_new = True

    def take_seat(self) -> None:
        """At an edge. A seat that has been empty keeps its sums, if they are of this epoch."""
        session, is_new, self._is_new = _session.current(), self._is_new, False
        present = [record for _, is_there, record in self._seats.values() if is_there]
        if not (is_new and session):
            return
        if not present:
            return self._put(self._first)
        epoch, is_there, own = self._seats.get(session.seat, (-1, False, ""))
        for metric in self._modules.values():
            metric.reset()  # One that is too large is in no record.
        self._put(_codec.from_json(json.loads(own if is_there else present[0])))
        if not is_there:
            is_current = epoch == self._trainer.current_epoch
            self._take_sums(_codec.from_json(json.loads(own)) if is_current else {})
        for record in present:
            self._type_empty_lists(_codec.from_json(json.loads(record)).get("empty", {}))

    def _type_empty_lists(self, empty: dict[str, dict[str, Tensor]]) -> None:
        """For an empty list, torchmetrics would gather floats, whatever the other ranks hold."""
        for name in empty.keys() & self._modules.keys():
            metric = self._modules[name]
            for key, typed in empty[name].items():
                if isinstance(held := vars(metric)[key], list) and not held:
                    vars(metric)[key] = [typed.to(metric.device)]

    def _take_sums(self, own: dict[str, Any]) -> None:
        """In place of another seat's, whose flags stay, since they decide on collectives."""
        for name, metric in self._modules.items():
            sums = own.get(f"module {name}", metric._defaults)
            vars(metric).update({key: _copy(sums[key]) for key in metric._defaults})
        for name, result in self._results["train"].items():
            sums = own.get(f"train {name}", [{"has_reset": True}])[-1]
            # A value that is the rank's alone had better be another rank's than none.
            if result.meta.sync.should or not sums["has_reset"]:
                sums = result._defaults if sums["has_reset"] else sums
                vars(result).update({key: _copy(sums[key]) for key in result._defaults})

    @contextlib.contextmanager
    def logging_in_a_step(self, is_short: bool) -> Iterator[None]:
        """Ranks whose shares differ do not log equally often, so each then logs its own value."""
        usual, loop = self._kinds._ResultMetric.forward, self._loop

        def forward(result: Any, value: Any, batch_size: int) -> None:
            alone = {"_fn": result.meta.sync.no_op} if is_short else {}
            with loop.at_any_size(), swapped(result.meta.sync, **alone):
                usual(result, value, batch_size)

        with swapped(self._kinds._ResultMetric, forward=forward):
            yield
