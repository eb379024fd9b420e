"""Importing this gives PyTorch an accelerator named "sim", with a collective library, "simcl"."""

import torch
import torch.distributed as dist

from . import device, library

torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", device)
dist.Backend.register_backend("simcl", library.create, devices=["sim"])
