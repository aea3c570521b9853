"""From A to B and back to A: over random models that torch cuts, and over the saves of real runs."""

import math
import random
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum

from ckpt_doctor import diff, reshard, scan
from tests.commands.reshard.saves import assert_same_files, described, load, tag_of
from tests.support.cases import contents, target

KEYS = ("master", "exp_avg", "exp_avg_sq")


@dataclass
class Model:
    groups: list
    """For each group, each name's master and moments."""
    frozen: dict
    zero: dict


def random_model(rng):
    def shape():
        return tuple(rng.randint(1, 7) for _ in range(rng.randint(0, 3)))

    torch.manual_seed(rng.random() * 2**32)
    groups = []
    for group in range(rng.randint(1, 3)):
        shapes = {f"group{group}.weight{number}": shape() for number in range(rng.randint(1, 9))}
        groups.append({name: {key: torch.randn(each) for key in KEYS} for name, each in shapes.items()})
    frozen = {f"frozen{number}": torch.randn(shape()).bfloat16() for number in range(rng.randint(1, 2))}
    zero = {"round_robin_gradients": rng.random() < 0.5, "parameter_alignment": rng.random() < 0.3}
    return Model(groups, frozen, zero | {"sub_group_size": rng.choice([5, 40, 1e9])})


def padded(tensor, multiple):
    return torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % multiple))


def cut_flat(group, ranks, zero):
    """The names in the buffer's order, the gaps behind them, and each rank's partition of each key."""
    names = list(group)
    if zero["round_robin_gradients"]:
        names = [name for first in range(ranks) for name in names[first::ranks]]
    alignment = 8 if zero["parameter_alignment"] else 1
    gaps = [-group[name]["master"].numel() % alignment for name in names[:-1]] + [0]
    partitions = {}
    for key in KEYS:
        flat = torch.cat(
            [*(padded(group[name][key], alignment) for name in names[:-1]), group[names[-1]][key].flatten()]
        )
        shares = padded(flat, 2 * ranks).chunk(ranks)
        if key == "master":
            shares = [flat[rank * len(share) :][: len(share)] for rank, share in enumerate(shares)]
        partitions[key] = [share.clone() for share in shares]
    return [(names, gaps, partitions)]


def cut_each(group, ranks, zero):
    """The same for each sub-group of stage 3."""
    sub_groups, filled = [[]], 0
    for name, tensors in group.items():
        if filled >= zero["sub_group_size"]:
            sub_groups, filled = [*sub_groups, []], 0
        sub_groups[-1].append(name)
        filled += math.ceil(tensors["master"].numel() / ranks)

    def partitions(names, key):
        rows = torch.cat([padded(group[name][key], ranks).view(ranks, -1) for name in names], dim=1)
        return [row.clone() for row in rows]

    return [(names, None, {key: partitions(names, key) for key in KEYS}) for names in sub_groups]


def files_of(model, ranks, stage):
    """What each file of a save holds, by name."""
    cuts = [(cut_each if stage == 3 else cut_flat)(group, ranks, model.zero) for group in model.groups]
    pieces = [piece for cut in cuts for piece in cut]
    numbers = iter(range(len(pieces)))
    param_groups = [{"lr": 0.1 * index, "params": [next(numbers) for _ in cut]} for index, cut in enumerate(cuts)]
    weights = {name: each["master"].bfloat16() for group in model.groups for name, each in group.items()} | model.frozen
    config = {"ds_config": {"zero_optimization": model.zero | {"stage": stage}, "bf16": {"enabled": True}}}
    files = {}
    for rank in range(ranks):
        state = {
            number: {"step": torch.tensor(7.0), **{key: partitions[key][rank] for key in KEYS[1:]}}
            for number, (_, _, partitions) in enumerate(pieces)
        }
        inner, masters = {"state": state, "param_groups": param_groups}, [piece[2]["master"][rank] for piece in pieces]
        optimizer = {"zero_stage": ZeroStageEnum(stage), "loss_scaler": LossScaler(1.0)}
        if stage == 3:
            optimizer |= {"partition_count": ranks, "optimizer_state_dict": inner, "fp32_flat_groups": masters}
        else:
            optimizer |= {"partition_count": [ranks] * len(pieces), "base_optimizer_state": inner}
            optimizer["single_partition_of_fp32_groups"] = masters
            optimizer["param_alignment_paddings"] = [gaps for _, gaps, _ in pieces]
        files[f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"] = config | {"optimizer_state_dict": optimizer}
        module, fragments = weights, model.frozen
        if stage == 3:
            module = {name: torch.empty(0, dtype=torch.bfloat16) for name in weights}
            fragments = {name: padded(each, ranks).chunk(ranks)[rank].clone() for name, each in fragments.items()}
        files[f"{f'zero_pp_rank_{rank}_' if stage == 3 else ''}mp_rank_00_model_states.pt"] = config | {
            "module": OrderedDict(module),
            "param_shapes": [OrderedDict((name, weights[name].shape) for name in names) for names, _, _ in pieces],
            "frozen_param_shapes": OrderedDict((n, t.shape) for n, t in model.frozen.items()) if stage > 1 else None,
            "frozen_param_fragments": OrderedDict(fragments) if stage > 1 else None,
            "global_steps": 7,
            "dp_world_size": ranks,
        }
    return files


def assert_holds(folder, files):
    assert sorted(path.name for path in tag_of(folder).iterdir()) == sorted(files)
    for name, wanted in files.items():
        found = load(tag_of(folder) / name)
        found, wanted = (each.get("optimizer_state_dict", each) for each in (found, wanted))
        assert described({key: found[key] for key in wanted}) == described(wanted), name


@pytest.mark.parametrize("seed", range(60))
def test_a_random_model_is_cut_as_torch_cuts_it_and_comes_back(tmp_path, seed):
    rng = random.Random(seed)
    model = random_model(rng)
    (ranks, stage), (new_ranks, new_stage) = ((rng.randint(1, 7), rng.randint(1, 3)) for _ in range(2))
    (tmp_path / "a" / "global_step7").mkdir(parents=True)
    (tmp_path / "a" / "latest").write_text("global_step7")
    for name, content in files_of(model, ranks, stage).items():
        torch.save(content, tmp_path / "a" / "global_step7" / name)

    reshard(tmp_path / "a", new_ranks, tmp_path / "b", stage=new_stage)
    reshard(tmp_path / "b", ranks, tmp_path / "back", stage=stage)

    assert_holds(tmp_path / "b", files_of(model, new_ranks, new_stage))
    assert_holds(tmp_path / "back", files_of(model, ranks, stage))
    assert diff(tmp_path / "a", tmp_path / "b").same


@pytest.mark.parametrize(
    ("case", "world_size", "stage"),
    [
        ("zero1-w2-bf16-frozen", 5, 3),
        ("zero1-w3-bf16-fp32accum", 2, 2),
        ("zero1-w4-bf16-pipeline", 6, None),
        ("zero1-w2-bf16-tp2", 6, None),
        ("zero2-w2-bf16-reuse", 3, 3),
        ("zero2-w2-bf16-exclude-frozen", 3, 3),
        ("zero2-w2-fp32-empty", 1, None),
        ("zero2-w4-bf16-moe", 6, None),
        ("zero2-w4-bf16-offload", 3, 3),
        ("zero3-w3-bf16-subgroups", 2, 2),
        ("hf-zero2-w2-qwen2", 7, 3),
        ("hf-zero3-w8-llama", 3, None),
        ("hf-zero3-w3-lora", 4, None),
    ],
)
def test_a_real_save_comes_back_as_deepspeed_wrote_it(tmp_path, case, world_size, stage):
    source = target(case)
    before = contents(source)

    there = reshard(source, world_size, tmp_path / "b", stage=stage)
    reshard(tmp_path / "b", there.saved_world_size, tmp_path / "back", stage=there.saved_stage)

    assert_same_files(tag_of(tmp_path / "back"), tag_of(source))
    assert contents(source) == before
    assert [save.world_size for save in scan(tmp_path / "b").saves] == [world_size]
    if "tp2" not in case:  # Slices are not joined, so there are no weights to compare.
        assert diff(source, tmp_path / "b").same


@pytest.mark.parametrize("case", ["ds0.9.1-zero1-w2-bf16", "ds0.10.3-zero2-w2-fp16", "ds0.10.3-zero3-w3-bf16"])
def test_an_old_releases_save_keeps_its_weights_and_its_release(tmp_path, case):
    reshard(target(case), 5, tmp_path / "out")

    assert diff(target(case), tmp_path / "out").same
    assert {load(path)["ds_version"] for path in tag_of(tmp_path / "out").iterdir()} == {case.split("-")[0][2:]}
