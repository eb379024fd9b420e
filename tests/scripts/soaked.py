"""The soak's training script. Each worker writes down what it tries and what comes of it."""

import hashlib
import json
import os
import signal
import time

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lesson
import reknit

RECORD = os.open(f"record-{os.getpid()}.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(kind, **fields):
    os.write(RECORD, json.dumps({"kind": kind, **fields}).encode() + b"\n")


class Signature:
    """Shows when a worker's state is replaced by another's."""

    pid = None

    def state_dict(self):
        return {"pid": self.pid}

    def load_state_dict(self, state):
        if state["pid"] not in (None, os.getpid()):
            note("given")


def end(*_):
    note("end")
    os._exit(0)


signal.signal(signal.SIGTERM, end)
dist.init_process_group("reknit")
net, optimizer = lesson.model_and_optimizer()
model, signature = DistributedDataParallel(net), Signature()
state = {"model": model, "optimizer": optimizer, "signature": signature}
job = reknit.Job(state, shards=lesson.SHARDS, checkpoint_dir="saved")
for step in job.steps(None):
    signature.pid = os.getpid()
    with step:
        place = {"epoch": job.epoch, "rank": dist.get_rank(), "ranks": dist.get_world_size()}
        note("try", step=step.index, share=list(step.share), **place)
        samples = lesson.samples(step.index)
        optimizer.zero_grad()
        for shard in step.shards():
            (lesson.loss(model, samples[shard.index]) * shard.weight).backward()
        time.sleep(0.01)
        optimizer.step()
    if step.committed:
        flat = lesson.flat_state(net, optimizer)
        digest = hashlib.sha256(flat.numpy().tobytes()).hexdigest()[:16]
        note("commit", digest=digest, probe=lesson.probe(flat))
