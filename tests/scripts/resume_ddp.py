"""Plain DDP over Gloo with its own checkpoints. It knows nothing of reknit."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
start = 0
if os.path.exists("checkpoint.pt"):
    start, weights = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
for step in range(start, 8):
    optimizer.zero_grad()
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        torch.save((step + 1, model.state_dict()), "checkpoint.pt")
        print(f"step {step + 1}")
    dist.barrier()
    while step == 3 and start == 0:
        time.sleep(1)  # The test kills a rank here.
dist.destroy_process_group()
