"""Trainer runs, of whole models and of PEFT adapters."""

from functools import partial

from tests.support.live_weights import live_weights
from tests.support.scenarios.scenario import Scenario
from tests.support.trainer_runs import make_trainer

EVERY_KIND = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm", "lm_head"]}


def with_lora(model, *, adapter="default", method="Lora", **config):
    import peft

    defaults = {"r": 3, "target_modules": ["q_proj", "v_proj"]}
    return peft.get_peft_model(model, getattr(peft, f"{method}Config")(**defaults | config), adapter)


def save_trainer(folder, *, lora=None, keep_frozen=False, **options):
    """With `lora`, the weights returned are the adapter's, under the names that PEFT gives them in a file."""
    from peft import get_peft_model_state_dict

    wrap = None if lora is None else partial(with_lora, **lora)
    trainer = make_trainer(str(folder), max_steps=2, save_steps=2, wrap=wrap, **options)
    trainer.train()
    if keep_frozen:
        trainer.model_wrapped.save_checkpoint(folder / "checkpoint-2")
    weights = live_weights(trainer.model)
    if lora is None:
        return weights
    # A frozen embedding is in Trainer's own adapter file too, unless ZeRO-3 left that ungathered.
    has_frozen = keep_frozen or options["zero"] != 3
    return get_peft_model_state_dict(
        trainer.model, weights, trainer.model.active_adapter, save_embedding_layers=has_frozen and "auto"
    )


def _run(ranks, **options):
    return Scenario(ranks, save_trainer, target="checkpoint-2", **options)


GATHERED = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
WHOLE_MODELS = {
    "trainer-ddp": _run(2),
    "trainer-zero1-w3": _run(3, zero=1, tied=True),
    "trainer-zero3-w2-gathered-tied": _run(2, zero=GATHERED, tied=True),
}
ADAPTERS = {
    "lora-zero2-every-kind": _run(2, zero=2, lora=EVERY_KIND),
    "lora-zero3-every-kind-frozen-kept": _run(2, zero=3, lora=EVERY_KIND, keep_frozen=True),
    "lora-zero3-every-kind": _run(2, zero=3, lora=EVERY_KIND),
    "lora-zero2-dora-named-frozen-kept": _run(2, zero=2, lora={"use_dora": True, "adapter": "math"}, keep_frozen=True),
    "lora-zero2-named": _run(2, zero=2, lora={"adapter": "math", "modules_to_save": ["lm_head"]}),
    "lora-zero3-dora-gathered": _run(2, zero=GATHERED, lora={"use_dora": True}),
    "lora-zero2-tied-head": _run(
        2, zero=2, tied=True, lora={"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}
    ),
    "lora-zero2-tokens": _run(2, zero=2, lora={"trainable_token_indices": [1, 2, 5]}),
    "loha-zero2": _run(2, zero=2, lora={"method": "LoHa"}),
    "lora-zero1-bias": _run(2, zero=1, lora={"lora_bias": True, "bias": "all"}),
}
