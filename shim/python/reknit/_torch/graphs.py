"""What ``torch.compile`` must keep out of, and what it takes for a constant with no guard."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo import OptimizedModule
from torch._dynamo.variables import distributed
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves

T = TypeVar("T", bound=type)


def never_compiled(cls: T) -> T:
    """For a class whose methods PyTorch's C++ calls. Under a compiled function each such call
    would begin a graph of its own. Unlike ``torch.compiler.disable``, this costs a call nothing."""
    for method in (m for base in cls.__mro__ for m in vars(base).values()):
        if isinstance(method, FunctionType) and method.__module__.startswith("reknit."):
            skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
            set_code_exec_strategy(method.__code__, skip)
    return cls


def is_asking() -> bool:
    """Whether the caller's answer goes into a graph, as that of ``dist.get_rank()`` does."""
    if CompileContext.try_get() is None:
        return False
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d":
        frame = frame.f_back
    return bool(frame and str(frame.f_globals.get("__name__")).startswith("torch._dynamo."))


def when_a_mesh_is_traced(note: Callable[[Any], None]) -> None:
    """Only in the releases whose guard on a mesh passes whenever it is the same object."""
    variable: Any = getattr(distributed, "DeviceMeshVariable", None)
    if variable is None:
        return
    usual = variable.__init__

    @functools.wraps(usual)
    def init(self: Any, value: Any, **options: Any) -> None:
        usual(self, value, **options)
        note(value)

    variable.__init__ = init


def has_compiled_parts(root: nn.Module) -> bool:
    return any(isinstance(it, OptimizedModule) or it._compiled_call_impl for it in root.modules())


def before_calls(module: nn.Module, note: Callable[..., None]) -> Callable[[], None]:
    """Gives what ends it. A hook could become part of a graph, to be compiled again without it."""
    attributes, name = vars(module), "_compiled_call_impl"
    compiled = attributes.get(name)

    def call(*args: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            note(args, options)
        return (compiled or module._call_impl)(*args, **options)

    attributes[name] = call
    return lambda: attributes.update({name: compiled})


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_compilers_own(value: object) -> bool:
    """Such as what a compiled module keeps of its settings and counters."""
    return type(value).__module__.startswith("torch._dynamo.")
