"""Each training loop for real. A function trains from step 0, or from the save `resume`, and returns its weights.

It saves at steps 2 and 4 into `run`, unless it resumes, and ends at step 6. Dropout makes the random state matter.
"""

from pathlib import Path

import torch

from tests.support.live_weights import live_weights
from tests.support.trainer_runs import make_trainer, with_dropout

STEPS, SAVED_AT = 6, (2, 4)


def net(dropout=0.3):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(dropout), torch.nn.Linear(8, 1))


def batch(step):
    return torch.randn(2, 4, generator=torch.Generator().manual_seed(step))


def trainer(run, resume=None, **options):
    made = make_trainer(run, max_steps=STEPS, save_steps=2, wrap=with_dropout, disable_tqdm=True, **options)
    made.train(resume_from_checkpoint=resume)
    assert made._initial_global_step == (4 if resume else 0)
    return live_weights(made.model)


def trainer_with_zero(run, resume=None):
    return trainer(run, resume, zero=2)


def accelerate(run, resume=None):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if resume:
        accelerator.load_state(resume)
    for step in range(5 if resume else 1, STEPS + 1):
        accelerator.backward(model(batch(step)).sum())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step in SAVED_AT and not resume:
            accelerator.save_state(f"{run}/checkpoint-{step}")
    return live_weights(accelerator.unwrap_model(model))


def lightning(run, resume=None):
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net(dropout=0)  # Lightning saves no random state.

        def training_step(self, *_):
            return self.net(batch(self.global_step)).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1)

    saver = pl.pytorch.callbacks.ModelCheckpoint(run, "{step}", save_top_k=-1)
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    module = Module()
    rows = torch.utils.data.DataLoader(range(2))
    pl.Trainer(max_steps=STEPS, callbacks=[saver], **options).fit(module, rows, ckpt_path=resume)
    return live_weights(module)


def deepspeed(run, resume=None):
    import deepspeed

    model = net(dropout=0)  # DeepSpeed saves no random state.
    zero = {"stage": 2, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.1), config=config
    )
    if resume:
        engine.load_checkpoint(str(Path(resume).parent))
        assert engine.global_steps == 4
    for step in range(engine.global_steps + 1, STEPS + 1):
        engine.backward(engine(batch(step)).sum())
        engine.step()
        if step in SAVED_AT and not resume:
            engine.save_checkpoint(run)
    return live_weights(model)


def plain(run, resume=None):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    parts = {"model.pt": model, "optimizer.pt": optimizer}
    if resume:
        for name, part in parts.items():
            part.load_state_dict(torch.load(Path(resume, name)))
        torch.set_rng_state(torch.load(Path(resume, "rng_state.pt")))
    for step in range(5 if resume else 1, STEPS + 1):
        model(batch(step)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in SAVED_AT and not resume:
            Path(run, f"step_{step}").mkdir(parents=True)
            for name, part in parts.items():
                torch.save(part.state_dict(), Path(run, f"step_{step}", name))
            torch.save(torch.get_rng_state(), Path(run, f"step_{step}", "rng_state.pt"))
    return live_weights(model)
