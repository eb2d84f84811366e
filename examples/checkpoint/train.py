"""Fits a small network to a sine, and saves its state after every epoch."""

import argparse
import os
import signal
from pathlib import Path

import torch

EPOCHS = 20
STEPS_PER_EPOCH = 50

parser = argparse.ArgumentParser()
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--die-after", type=int, metavar="EPOCH")
arguments = parser.parse_args()

torch.manual_seed(0)
torch.set_num_threads(1)
inputs = torch.linspace(-3, 3, 256).unsqueeze(1)
model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
saved = arguments.checkpoint / "state.pt"
done = 0
if saved.exists():
    state = torch.load(saved)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["epoch"]
    print(f"going on after epoch {done}")

for epoch in range(done + 1, EPOCHS + 1):
    for _ in range(STEPS_PER_EPOCH):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} loss {loss.item()}")
    # The rename is atomic, so a kill at any moment leaves a whole state.
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, f"{saved}.new")
    os.replace(f"{saved}.new", saved)
    if epoch == arguments.die_after:
        os.kill(os.getpid(), signal.SIGKILL)
