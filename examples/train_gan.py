"""A GAN that learns points on a ring. It communicates after an update, so it commits at the end.

reknit run --nproc-per-node 4 examples/train_gan.py
"""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import reknit

NOISE, BATCH, RADIUS = 8, 64, 2.0


def network(inputs: int, outputs: int) -> DistributedDataParallel:
    hidden = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
    return DistributedDataParallel(nn.Sequential(*hidden, nn.Linear(64, outputs)))


def ring() -> Tensor:
    return RADIUS * functional.normalize(torch.randn(BATCH, 2)) + 0.05 * torch.randn(BATCH, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GAN.")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--save", help="where to put the generator's final weights")
    args = parser.parse_args()

    dist.init_process_group("reknit")
    torch.manual_seed(0)
    generator, critic = network(NOISE, 2), network(2, 1)
    generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
    critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.999))
    job = reknit.Job(
        {
            "generator": generator,
            "critic": critic,
            "generator optimizer": generator_optimizer,
            "critic optimizer": critic_optimizer,
        },
        shards=4,
        commit="end",
    )

    for step in job.steps(args.steps):
        with step:
            critic_optimizer.zero_grad()
            for shard in step.shards():
                with torch.no_grad():
                    fake = generator(torch.randn(BATCH, NOISE))
                on_real, on_fake = critic(torch.cat([ring(), fake])).chunk(2)
                loss = functional.softplus(-on_real).mean() + functional.softplus(on_fake).mean()
                (loss * shard.weight).backward()
                step.mean("critic", loss)
            critic_optimizer.step()

            generator_optimizer.zero_grad()
            for shard in step.shards():
                fake = generator(torch.randn(BATCH, NOISE))
                (functional.softplus(-critic(fake)).mean() * shard.weight).backward()
                step.mean("radius", fake.norm(dim=1).mean())
            generator_optimizer.step()
        if step.committed and job.is_main and (step.index + 1) % 50 == 0:
            critic_loss, radius = step.means["critic"], step.means["radius"]
            print(
                f"step {step.index:4}  critic loss {critic_loss:.3f}  "
                f"radius {radius:.2f} of {RADIUS}"
            )

    if job.is_main and args.save:
        torch.save(generator.module.state_dict(), args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
