"""Loads device.cpp, and is what `torch.cuda` is to a GPU."""

import contextlib
import ctypes

import torch

from . import build

assert build.BUILT.exists(), f"the simulated device is not built; run python {build.__file__}"
machine = ctypes.CDLL(build.BUILT)
machine.may_run.restype = ctypes.c_bool
machine.take_peak_bytes.restype = ctypes.c_int64

Stream = torch.Stream
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
device = torch.accelerator.device_index


def Event(**options):
    return torch.Event("sim", **options)


def stream(one):
    return contextlib.nullcontext() if one is None else one


def is_available():
    return True


def is_initialized():
    return machine.used_devices() != 0


def device_count():
    return 4


def _is_in_bad_fork():
    return False


def get_rng_state(_device=None):
    return torch.ops.sim.rng_state().clone()


def set_rng_state(state, _device=None):
    torch.ops.sim.rng_state().copy_(state)


def manual_seed_all(seed):
    set_rng_state(torch.Generator().manual_seed(seed).get_state())
