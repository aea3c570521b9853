"""Real DeepSpeed and the real Trainer resume what `reshard` wrote, and go on as the unbroken run does."""

import pytest
import torch

from ckpt_doctor import reshard, scan
from tests.support.deepspeed_runs import WORDS, Awkward, start_engine
from tests.support.live_weights import assert_same_weights, live_weights
from tests.support.ranks import run_ranks
from tests.support.trainer_runs import train

pytestmark = pytest.mark.slow


def step(engine):
    """Every rank gets the same batch, so that the gradient does not depend on their number."""
    tokens = torch.randint(WORDS, (2, 5), generator=torch.Generator().manual_seed(engine.global_steps))
    overflows = engine.fp16_enabled() and engine.global_steps in (1, 2)  # So that the loss scale has a history.
    engine.backward(engine(tokens) * (1e9 if overflows else 1))
    engine.step()


def live_state(engine):
    from deepspeed.utils import safe_get_full_optimizer_state

    if engine.zero_optimization_stage() < 3:
        engine.optimizer._relink_hp_params_optimizer_state()  # A step links only the first group's moments.
    state = live_weights(engine.module)
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            for key in ("exp_avg", "exp_avg_sq"):
                state[f"{name}.{key}"] = safe_get_full_optimizer_state(parameter, key).clone()
    counters = [engine.global_steps, engine.skipped_steps, engine.optimizer.loss_scale]
    return state | {"counters": torch.tensor(counters)}


def save_or_resume(folder, *, resumes, stage, zero=(), **config):
    """The state at the save, and the weights one step later."""
    import deepspeed

    torch.manual_seed(resumes)
    engine = start_engine(Awkward(frozen=True), zero=dict(zero, stage=stage), **config)
    if resumes:
        _, client_state = engine.load_checkpoint(folder)
        assert client_state["epoch"] == 3
    else:
        for _ in range(4):
            step(engine)
        engine.save_checkpoint(folder, client_state={"epoch": 3})
    # Under round robin, DeepSpeed's accessors give wrong values.
    saved = {} if "round_robin_gradients" in zero else live_state(engine)
    step(engine)
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return saved, {name: each.detach().clone() for name, each in engine.module.named_parameters()}


@pytest.mark.parametrize(
    ("ranks", "stages", "options"),
    [
        (
            (2, 3),
            (2, 3),
            {"zero": {"sub_group_size": 60}, "dtype": "fp16", "fp16": {"enabled": True, "initial_scale_power": 4}},
        ),
        ((3, 2), (3, 2), {"zero": {"sub_group_size": 60, "parameter_alignment": True}}),
        ((2, 3), (2, 2), {"zero": {"round_robin_gradients": True}, "dtype": "fp32"}),
    ],
    ids=["fp16 to stage 3", "from stage 3", "round robin"],
)
def test_deepspeed_loads_the_same_state_and_takes_the_same_step(tmp_path, ranks, stages, options):
    saved, stepped = run_ranks(ranks[0], save_or_resume, tmp_path / "a", resumes=False, stage=stages[0], **options)[0]

    reshard(tmp_path / "a", ranks[1], tmp_path / "b", stage=stages[1])

    loaded, resumed = run_ranks(ranks[1], save_or_resume, tmp_path / "b", resumes=True, stage=stages[1], **options)[0]
    assert_same_weights(loaded, saved)
    # An update is about 1e-2. The mean over another number of ranks rounds differently, which can flip a last bit.
    rtol = 2 * torch.finfo(stepped["scale"].dtype).eps
    torch.testing.assert_close(resumed, stepped, rtol=rtol, atol=1e-6 if options.get("dtype") == "fp32" else 3e-4)


def trainers_config(stage):
    zero = {"stage": stage, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 0}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {"zero_optimization": zero, "bf16": {"enabled": "auto"}, **dict.fromkeys(automatic, "auto")}


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))


@pytest.mark.parametrize(("wrap", "stages"), [(None, (3, 0)), (with_lora, (0,))], ids=["llama", "lora"])
def test_trainer_goes_on_with_the_printed_accumulation_with_deepspeed_and_without(tmp_path, wrap, stages):
    options = {"wrap": wrap, "weight_decay": 0.1, "bf16": True}
    unbroken = train(tmp_path / "run", ranks=2, zero=2, **options)

    for stage in stages:
        output = tmp_path / f"stage{stage}" / "checkpoint-4"
        result = reshard(tmp_path / "run" / "checkpoint-4", 1, output, stage=stage)

        assert [(save.world_size, save.resumes) for save in scan(output).saves] == [(1, True)]
        accumulation = result.gradient_accumulation_steps
        layout = {"ranks": 1, "deepspeed": trainers_config(stage)} if stage else {}
        resumed = train(output.parent, resume=output, gradient_accumulation_steps=accumulation, **layout, **options)
        assert (resumed.first_step, accumulation) == (4, 2)
        torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=2e-3, check_dtype=False)


def test_a_best_checkpoint_of_the_old_size_is_pointed_out_and_the_advice_works(tmp_path):
    first_is_best = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    options = {
        "deepspeed": trainers_config(2),
        "bf16": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
    }
    train(tmp_path / "run", ranks=2, max_steps=4, **options, **first_is_best)

    [finding] = reshard(tmp_path / "run/checkpoint-4", 1, tmp_path / "new/checkpoint-4").findings

    assert "into checkpoint-2" in finding.help
    assert not reshard(tmp_path / "run/checkpoint-2", 1, tmp_path / "new/checkpoint-2").findings
    assert train(tmp_path / "new", resume=True, ranks=1, max_steps=6, **options, **first_is_best).first_step == 4
