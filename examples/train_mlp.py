"""Trains a tensor-parallel MLP to copy a smaller, random one.

python examples/train_mlp.py
torchrun --nproc-per-node 4 examples/train_mlp.py
"""

import argparse

import torch

import tileweft
from tileweft.nn import ColumnParallelLinear, RowParallelLinear

WIDTH, HIDDEN, TOKENS_A_RANK = 64, 512, 256


def train(world: tileweft.World, steps: int) -> None:
    torch.manual_seed(0)  # With one seed, the model is the same on any number of ranks.
    teacher = torch.nn.Sequential(torch.nn.Linear(WIDTH, 32), torch.nn.Tanh(), torch.nn.Linear(32, WIDTH))
    teacher.requires_grad_(False).to(world.device)
    # Each rank has its own tokens. The first layer gathers them as it multiplies, and the second scatters its sums.
    model = torch.nn.Sequential(
        ColumnParallelLinear(WIDTH, HIDDEN, world=world, sequence_parallel=True, return_bias=False),
        torch.nn.GELU(),
        RowParallelLinear(HIDDEN, WIDTH, world=world, sequence_parallel=True, return_bias=False),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    torch.manual_seed(1 + world.rank)
    for step in range(1, steps + 1):
        x = torch.randn(TOKENS_A_RANK, WIDTH, device=world.device)
        with torch.autocast(world.device.type, torch.bfloat16):
            y = model(x)
        loss = (y.float() - teacher(x)).square().mean() / world.size
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, steps) or step % 50 == 0:
            total = tileweft.all_reduce(world, loss.detach()[None]).item()
            if world.rank == 0:
                print(f"step {step}: loss {total:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: a GPU for each rank, if there are any")
    arguments = parser.parse_args()
    with tileweft.World.from_environment(device="cpu" if arguments.device == "cpu" else None) as world:
        train(world, arguments.steps)


if __name__ == "__main__":
    main()
