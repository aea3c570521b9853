"""A tiny Llama under the real Trainer: alone, under DDP, or under ZeRO."""

from dataclasses import dataclass

import torch

from tests.support.live_weights import live_weights
from tests.support.ranks import run_ranks


@dataclass
class Run:
    weights: dict
    """At the end; under ZeRO, the fp32 masters."""
    history: list
    first_step: int
    """The step that training started from, which shows that a resume did not start afresh."""

    @property
    def losses(self):
        return {entry["step"]: entry["loss"] for entry in self.history if "loss" in entry}


def train(output, *, ranks=None, log=None, **options):
    """Train in fresh processes, with the options of `make_trainer`. A crash raises `RankFailed`."""
    return run_ranks(ranks, _train, str(output), log=log, **options)[0]


def _train(output, *, resume=None, save_state=False, **options):
    trainer = make_trainer(output, **options)
    trainer.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))
    if save_state:
        trainer.save_state()
    return Run(live_weights(trainer.model), trainer.state.log_history, trainer._initial_global_step)


def make_trainer(output, *, zero=None, tensor_from_step=None, callbacks=(), tied=False, wrap=None, **arguments):
    """8 steps, logged each and saved every 4, unless `arguments` (for TrainingArguments) say otherwise.

    `zero` is a stage or a whole `zero_optimization` section. From `tensor_from_step` on, grad_norm is logged as a
    Tensor, as transformers 4.38 did under DeepSpeed. `wrap` takes the model and returns the one to train.
    """
    from transformers import Trainer, TrainingArguments

    class TensorLoggingTrainer(Trainer):
        def log(self, logs, *args, **kwargs):
            if tensor_from_step is not None and self.state.global_step >= tensor_from_step and "grad_norm" in logs:
                logs["grad_norm"] = torch.tensor(logs["grad_norm"])
            super().log(logs, *args, **kwargs)

    defaults = {"max_steps": 8, "save_steps": 4, "logging_steps": 1, "learning_rate": 1e-2, "optim": "adamw_torch"}
    if zero is not None:
        defaults |= {"deepspeed": _deepspeed_config(zero), "bf16": True}
    args = TrainingArguments(
        output, use_cpu=True, report_to="none", **{"per_device_train_batch_size": 2, **defaults, **arguments}
    )
    model = tiny_llama(tied=tied)  # After the arguments, so that ZeRO-3 partitions it.
    tokens = torch.randint(37, (64, 6), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    return TensorLoggingTrainer(
        wrap(model) if wrap else model, args, train_dataset=rows, eval_dataset=rows[:4], callbacks=list(callbacks)
    )


def tiny_llama(*, tied=False, seed=0, intermediate_size=11):
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(seed)
    sizes = {"vocab_size": 37, "hidden_size": 8, "intermediate_size": intermediate_size, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=tied))


def _deepspeed_config(zero):
    # The default buckets hold 500 million elements a rank.
    buckets = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000, "stage3_param_persistence_threshold": 0}
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
    return {
        "zero_optimization": buckets | (zero if isinstance(zero, dict) else {"stage": zero}),
        "bf16": {"enabled": "auto"},
        **dict.fromkeys(automatic, "auto"),
    }


def diverging_at(step):
    """A callback that gives one step an infinite learning rate. DeepSpeed would skip a step whose gradients are NaN."""
    from transformers import TrainerCallback

    class Diverge(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            if state.global_step + 1 == step:
                for group in optimizer.param_groups:
                    group["lr"] = torch.inf

    return Diverge()


def with_dropout(model):
    """A `wrap` under which the random state matters."""
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.3
    return model
