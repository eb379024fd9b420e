"""All that a joiner needs from a donor: the Job's dict, and what no ``state_dict`` holds."""

from __future__ import annotations

import itertools
import json
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from reknit import _torch
from reknit._basics import _devices, _memory
from reknit._basics._small_tensors import Packer
from reknit._distributed import _ddp
from reknit._native import UsageError, checksum

from . import _codec, _fingerprint, _forgotten, _gradients, _names, _per_rank, _unrecoverable
from ._module_settings import ModuleSettings
from ._replaced_modules import ReplacedModules
from ._values import Values

T = TypeVar("T")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> Any: ...


def _unique(items: Iterable[T | None]) -> list[T]:
    listed = list(items)
    by_id = dict(zip(map(id, listed), listed, strict=True))
    by_id.pop(id(None), None)
    return cast("list[T]", list(by_id.values()))


def state_of(target: Stateful) -> Any:
    """ZeRO's own method would gather all shards. Its inner optimizer is state by itself."""
    if _unrecoverable.is_zero(target):
        return torch.optim.Optimizer.state_dict(target)  # type: ignore[arg-type]
    return target.state_dict()


def load_exactly(target: Stateful, state: Any) -> None:
    groups = list(target.param_groups) if isinstance(target, torch.optim.Optimizer) else []
    if _unrecoverable.is_zero(target):
        torch.optim.Optimizer.load_state_dict(target, state)  # type: ignore[arg-type]
    else:
        target.load_state_dict(state)
    if not isinstance(target, torch.optim.Optimizer):
        return
    # An optimizer makes new groups, but the script may hold one to set its learning rate.
    for at, (held, loaded) in enumerate(zip(groups, map(dict, target.param_groups), strict=False)):
        held.clear()
        held.update(loaded)
        target.param_groups[at] = held
    # An optimizer casts what it loads to its parameter's type, which would round fp32 moments.
    for group, saved in zip(target.param_groups, state["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved["params"], strict=True):
            for key, value in state["state"].get(index, {}).items():
                loaded = target.state[parameter][key]
                if (
                    isinstance(value, Tensor)
                    and isinstance(loaded, Tensor)
                    and loaded.dtype != value.dtype
                ):
                    target.state[parameter][key] = value.to(loaded.device)


class State:
    def __init__(
        self, objects: Mapping[str, Stateful], per_rank: Mapping[str, Stateful] | None = None
    ) -> None:
        if not isinstance(objects, Mapping) or not objects:
            raise UsageError(
                'reknit.Job takes a dict such as {"model": model, "optimizer": optimizer}'
            )
        if not isinstance(per_rank or {}, Mapping) or objects.keys() & (per_rank or {}):
            raise UsageError(
                'per_rank takes a dict such as {"queue": queue}, '
                "whose names are not also in the Job's first dict"
            )
        objects, self.per_rank = {**objects, **(per_rank or {})}, list(per_rank or ())
        self.given = list(objects.values())
        # Asking these for their state would be a collective.
        self.objects = {
            name: value
            for name, value in objects.items()
            if not _unrecoverable.is_sharded_by_fsdp1(value)
        }
        for name, value in self.objects.items():
            if not all(
                callable(getattr(value, method, None))
                for method in ("state_dict", "load_state_dict")
            ):
                raise UsageError(
                    f"{name!r} in the Job's dict is a {type(value).__qualname__}, "
                    "which cannot be sent "
                    "to a joiner; give it state_dict() and load_state_dict(), "
                    "or keep it in a reknit.Values"
                )
            _codec.Encoder().encode(state_of(value), f"{name}.state_dict()")
        self.modules: list[nn.Module] = []
        self.module_settings, self.replaced_modules = ModuleSettings([]), ReplacedModules([], [])
        # As they were last found, and the same without repeats.
        self._listed: list[Tensor | None] = []
        self._parameters: list[Tensor] = []
        # What counts as state although it is not in the dict.
        self.found: dict[str, Stateful] = {}
        self._list_optimizers()
        self.unregistered: list[nn.Module] = []
        self.sharded: list[Any] = []
        # reknit's own, which change only as a round commits.
        self.own: dict[str, Stateful] = {}
        self.gradients = _gradients.SpentGradients()
        self.samples = _fingerprint.Samples()
        # For undo points, by what each is given.
        self.packers: dict[str, Packer] = {}
        # What the last state that was loaded has lacked, and so still is as set-up made it.
        self.missing: list[str] = []

    def _list_optimizers(self) -> None:
        everything = self.objects | self.found
        self.named_optimizers = {
            name: value
            for name, value in everything.items()
            if isinstance(value, torch.optim.Optimizer)
        }
        self.optimizers = list(self.named_optimizers.values())
        self.scalers = [it for it in everything.values() if isinstance(it, torch.amp.GradScaler)]
        self.is_scaled = any(scaler.is_enabled() for scaler in self.scalers)

    def survey(self) -> None:
        """Finds the modules and the forgotten state, once set-up has made them all."""
        roots = [value for value in self.objects.values() if isinstance(value, nn.Module)]
        registered = _unique(module for root in roots for module in root.modules())
        for module in registered:
            if isinstance(module, DistributedDataParallel):
                _ddp.adopt(module)
        # A joiner skipped DDP's first broadcast, so it needs these too.
        known = set(map(id, registered))  # A metric of torchmetrics is equal to anything.
        self.unregistered = [ddp.module for ddp in _ddp.instances() if id(ddp.module) not in known]
        self.modules = _unique(
            registered + [module for root in self.unregistered for module in root.modules()]
        )
        self.sharded = _torch.fsdp.among(self.modules)
        self.module_settings = ModuleSettings(self.modules)
        named = [(str(name), it) for name, it in self.objects.items() if isinstance(it, nn.Module)]
        named += [(f"{type(it).__name__} {at}", it) for at, it in enumerate(self.unregistered)]
        variables = ((f"`{name}`", it) for name, it in _forgotten.modules_of_the_script())
        self.replaced_modules = ReplacedModules(named, variables)
        made = _forgotten.alive()
        self._made_in_set_up, self._last_of_set_up = weakref.WeakSet(made), _forgotten.newest()
        for name, value in _forgotten.among(made, self.given, self.parameters()).items():
            is_scheduler = isinstance(value, torch.optim.lr_scheduler.LRScheduler)
            self.found[f"the {name}"] = _forgotten.Sendable(value) if is_scheduler else value
        self.found |= _per_rank.hooks()
        self._list_optimizers()
        buffers = (it for module in self.modules for it in module.buffers(recurse=False))
        self.other_modules = _forgotten.OtherModules([*self.parameters(), *buffers])
        self._first_groups = self._groups()
        for parameter in self.parameters():
            _devices.note_home(parameter.device)

    def notice_changed_modules(self) -> None:
        self.found |= self.other_modules.changed(self.found)

    def made_in_the_loop(self) -> dict[str, Any]:
        """Optimizers, schedulers and scalers that would be state, had set-up made them."""
        if _forgotten.newest() is self._last_of_set_up:
            return {}
        late = [made for made in _forgotten.alive() if made not in self._made_in_set_up]
        return _forgotten.among(late, self.optimizers, self.parameters())

    def _groups(self) -> dict[str, list[list[int]]]:
        places = {id(parameter): at for at, parameter in enumerate(self.parameters())}
        return {
            name: [[places[id(p)] for p in group["params"]] for group in optimizer.param_groups]
            for name, optimizer in self.named_optimizers.items()
        }

    def _add_groups(self, changes: dict[str, list[list[list[int]]]]) -> None:
        """Gives each optimizer the parameters that the loop has added to it since set-up."""
        parameters = self.parameters()
        for name, (first, present) in changes.items():
            if self._first_groups.get(name) == first:
                if any(at >= len(parameters) for places in present for at in places):
                    raise UsageError(
                        f"the loop has made parameters for {name!r}; make them before it"
                    )
                groups = self.named_optimizers[name].param_groups
                groups[len(present) :] = []
                groups += [{} for _ in present[len(groups) :]]
                for group, places in zip(groups, present, strict=True):
                    group["params"] = [parameters[at] for at in places]

    def reshard(self) -> None:
        """After a forward pass alone, FSDP leaves whole parameters in the place of their shards."""
        for module in self.sharded:
            module.reshard()

    def named_parameters(self) -> dict[str, Tensor]:
        """All that reknit can read, by names for people."""
        return _names.of_parameters(self.parameters(), self.objects, self.unregistered)

    def parameters(self) -> list[Tensor]:
        listed = [*_torch.tensors.parameters_in(self.modules), *self.trained()]
        if not _torch.tensors.are_same(listed, self._listed):
            self._listed, self._parameters = listed, _unique(listed)
        return self._parameters.copy()

    def trained(self) -> list[Tensor]:
        """The parameters that an optimizer updates."""
        return list(itertools.chain.from_iterable(map(_forgotten.parameters_of, self.optimizers)))

    def _loose_parameters(self) -> list[Tensor]:
        housed = set(map(id, _torch.tensors.parameters_in(self.modules)))
        return [parameter for parameter in self.parameters() if id(parameter) not in housed]

    def homes(self) -> dict[str, Tensor]:
        """The tensors that a joiner may receive into, by names that all copies give them."""
        parameters = self.parameters()
        homes = {f"parameter {at}": parameter for at, parameter in enumerate(parameters)}
        for number, optimizer in enumerate(self.optimizers):
            for at, parameter in enumerate(parameters):
                kept = optimizer.state.get(parameter)
                for key, value in kept.items() if isinstance(kept, dict) else ():
                    homes[f"optimizer {number} {at} {key}"] = value
        for number, module in enumerate(self.modules):
            for name, buffer in _torch.tensors.own_buffers(module).items():
                homes[f"buffer {number} {name}"] = buffer  # type: ignore[assignment]
        return {name: value for name, value in homes.items() if _codec.is_tensor(value)}

    def names_of(self, tensors: list[Tensor]) -> list[str | None]:
        """Those of their homes."""
        names = {_codec.identity(home): name for name, home in reversed(self.homes().items())}
        return [names.get(_codec.identity(tensor)) for tensor in tensors]

    def drop_gradients(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def tensors(self) -> list[Tensor]:
        return list(map(_torch.tensors.local, self.export()[1]))

    def fingerprints(self) -> dict[str, int]:
        sums = {}
        for name, value in self.objects.items():
            encoder = _codec.Encoder()
            description = encoder.encode(state_of(value), f"{name}.state_dict()")
            tensors = [_memory.on_host(_torch.tensors.local(t)) for t in encoder.tensors]
            sums[str(name)] = checksum(json.dumps(description).encode(), _memory.spans(tensors))
        return sums

    def export(self) -> tuple[Any, list[Tensor]]:
        encoder = _codec.Encoder()
        return encoder.encode(self._everything(), "the state"), encoder.tensors

    def digest(self) -> int:
        """Of all that is the script's."""
        encoder = _codec.Encoder()
        description = encoder.encode(self._everything() | {"own": None}, "the state")
        tensors = _fingerprint.digests(map(_fingerprint.flat, encoder.tensors))
        return _fingerprint.of_values([description, tensors])

    def _everything(self) -> dict[str, Any]:
        self.reshard()
        self.notice_changed_modules()
        parameters, dropped = self.parameters(), self.gradients.droppable()
        are_zeroed = self.gradients.are_zeroed
        groups = {name: [self._first_groups[name], now] for name, now in self._groups().items()}
        return {
            "objects": {name: state_of(value) for name, value in self.objects.items()},
            "found": {name: state_of(value) for name, value in self.found.items()},
            "groups": {name: pair for name, pair in groups.items() if pair[0] != pair[1]},
            "own": {name: value.state_dict() for name, value in self.own.items()},
            "unregistered": [module.state_dict() for module in self.unregistered],
            "buffers": [dict(_torch.tensors.own_buffers(module)) for module in self.modules],
            "training": [module.training for module in self.modules],
            "module settings": self.module_settings.state_dict(),
            "replaced modules": self.replaced_modules.state_dict(),
            # An optimizer may hold parameters that are in no module, such as master weights.
            "loose": self._loose_parameters(),
            "grads": [None if id(p) in dropped else p.grad for p in parameters],
            "zeroed": [
                at
                for at, p in enumerate(parameters)
                if id(p) in dropped and are_zeroed and _gradients.is_dense(p.grad)
            ],
            "clearing": self.gradients.state_dict(),
            "requires_grad": [parameter.requires_grad for parameter in parameters],
        }

    def load(self, description: Any, tensors: list[Tensor], with_own: bool = True) -> None:
        """A stored state may lack the keys that are read with ``get``."""
        state = _codec.decode(description, tensors)
        self.reshard()
        self.gradients.load_state_dict(state.get("clearing", [0, False, False]))
        self._add_groups(state.get("groups", {}))
        for name in self.own.keys() & state["own"].keys() if with_own else ():
            self.own[name].load_state_dict(state["own"][name])
        # Buffers come first, since one that has changed its shape would not load.
        for module, buffers, training in zip(
            self.modules, state["buffers"], state["training"], strict=True
        ):
            module.training = training
            for name, buffer in buffers.items():
                put_buffer(module, name, _torch.tensors.own_buffers(module).get(name), buffer)
        self.module_settings.load_state_dict(state.get("module settings", {}))
        self.replaced_modules.load_state_dict(state.get("replaced modules", {}))
        self._load_objects(state["objects"], state.get("found", {}))
        for module, saved in zip(self.unregistered, state["unregistered"], strict=True):
            module.load_state_dict(saved)
        # The parameters that only a missing optimizer has come last.
        is_whole = not self.missing
        for parameter, value in zip(self._loose_parameters(), state["loose"], strict=is_whole):
            parameter.detach().copy_(value)
        ddps, zeroed = _ddp.instances(), set(state.get("zeroed", ()))
        each = zip(self.parameters(), state["grads"], state["requires_grad"], strict=is_whole)
        for at, (parameter, grad, wanted) in enumerate(each):
            parameter.requires_grad_(wanted)
            grad = _gradients.blank(parameter, at in zeroed) if grad is None else grad
            _torch.ddp.restore_grad(ddps, parameter, grad)

    def _load_objects(self, objects: dict[str, Any], found: dict[str, Any]) -> None:
        self.found |= {name: it for name, it in self.other_modules.all().items() if name in found}
        self.missing = []
        # A registered object may wrap one that was found, and so has the last word.
        for name, value in self.found.items():
            if name in found:
                load_exactly(value, found[name])
            elif isinstance(value, torch.optim.Optimizer) or not _forgotten.is_held_by(
                value, self.given
            ):
                self.missing.append(name)
        for name, value in self.objects.items():
            # Adding one is the way out of a drift, so the checkpoint from before must serve.
            if isinstance(value, Values) and name not in objects:
                self.missing.append(repr(name))
            else:
                load_exactly(value, objects[name])


def put_buffer(module: nn.Module, name: str, holder: Tensor | None, value: Tensor | None) -> None:
    """Writes into `holder` where it fits, since others may hold that tensor too."""
    if (
        holder is not None
        and value is not None
        and (holder.shape, holder.dtype) == (value.shape, value.dtype)
    ):
        with torch.inference_mode(holder.is_inference()):
            # An expanded tensor cannot be written to, and so cannot have changed.
            if 0 not in holder.stride():
                holder.detach().copy_(value)
        value = holder
    _torch.tensors.own_buffers(module)[name] = value
