"""Trainer runs that went on for long."""

import json
import random
import shutil
from pathlib import Path

import torch

TEMPLATE = Path(__file__).parent.parent / "tests/fixtures/hf-plain-llama/input/checkpoint-4"


def history_of(entries: int) -> list[dict[str, float]]:
    """What Trainer logs at every step."""
    noise = random.Random(0).random
    return [
        {"epoch": step / entries, "grad_norm": noise(), "learning_rate": noise() / 1e4, "loss": noise(), "step": step}
        for step in range(1, entries + 1)
    ]


def save_checkpoint(run: Path, history: list[dict[str, float]]) -> None:
    """A real checkpoint of a tiny model, with its counters moved to the last step of `history`."""
    step = len(history)
    folder = shutil.copytree(TEMPLATE, run / f"checkpoint-{step}")
    state = json.loads((folder / "trainer_state.json").read_text()) | {"global_step": step, "log_history": history}
    (folder / "trainer_state.json").write_text(json.dumps(state, indent=2, sort_keys=True))
    optimizer = torch.load(folder / "optimizer.pt")
    for moments in optimizer["state"].values():
        moments["step"].fill_(step)
    torch.save(optimizer, folder / "optimizer.pt")
    torch.save(torch.load(folder / "scheduler.pt") | {"last_epoch": step}, folder / "scheduler.pt")


def many_checkpoints(run: Path) -> None:
    history = history_of(3000)
    for step in range(10, 3001, 10):
        save_checkpoint(run, history[:step])


def long_history(run: Path) -> None:
    save_checkpoint(run, history_of(500_000))
