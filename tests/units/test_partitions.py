"""The arithmetic of shards, against tensors that torch itself pads and cuts."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_doctor import CheckpointError, open_checkpoint
from ckpt_doctor.core.tensors.coverage import Chunk, coverage_fault

seeded = settings(derandomize=True, deadline=None, max_examples=40)
shapes = st.lists(st.integers(0, 5), max_size=3).map(tuple)
groups_of_shapes = st.lists(st.lists(shapes, min_size=1, max_size=4), min_size=1, max_size=3)


def _numbered(groups):
    """Every item of every parameter has a value of its own."""
    counter = itertools.count(1)
    return [
        {
            f"group{g}.p{p}": torch.tensor([float(next(counter)) for _ in range(int(np.prod(shape)))]).reshape(shape)
            for p, shape in enumerate(group)
        }
        for g, group in enumerate(groups)
    ]


def _padded(flat, multiple):
    return torch.cat([flat, torch.full((-len(flat) % multiple,), torch.nan)])


def _cut_flat(group, world, alignment, trim):
    flat = torch.cat([_padded(value.flatten(), alignment) for value in group.values()])
    parts = _padded(flat, 2 * world).view(world, -1) if len(flat) else torch.zeros(world, 0)
    share = parts.shape[1]
    trimmed = {"all": range(world), "last": [world - 1], "none": []}[trim]
    return [part[: max(0, len(flat) - r * share)] if r in trimmed else part for r, part in enumerate(parts)]


def _cut_each(group, world):
    rows = [_padded(value.flatten(), world) for value in group.values()]
    return list(torch.cat([row.view(world, len(row) // world) for row in rows], dim=1))


def _merged(groups, partitions, stage, **optimizer):
    """Save the partitions under DeepSpeed's names and keys, and read the weights back."""
    world = len(partitions[0])
    model = {
        "module": {n: value if stage < 3 else torch.zeros(0) for group in groups for n, value in group.items()},
        "param_shapes": [{name: value.shape for name, value in group.items()} for group in groups],
        "dp_world_size": world,
    }
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(world):
            state = {key: [parts[rank].clone() for parts in partitions], "partition_count": world, **optimizer}
            prefix = f"zero_pp_rank_{rank}_"
            torch.save({"optimizer_state_dict": state}, Path(folder, f"{prefix}mp_rank_00_optim_states.pt"))
            torch.save(model, Path(folder, f"{prefix if stage == 3 else ''}mp_rank_00_model_states.pt"))
        checkpoint = open_checkpoint(folder)
        return {name: (tuple(checkpoint[name].shape), checkpoint[name].tolist()) for name in checkpoint}


def _plain(groups):
    return {name: (tuple(value.shape), value.tolist()) for group in groups for name, value in group.items()}


@seeded
@given(groups_of_shapes, st.integers(1, 12), st.sampled_from([1, 8]), st.sampled_from(["all", "last", "none"]))
def test_flat_groups_merge_at_any_world_size(shapes, world, alignment, trim):
    groups = _numbered(shapes)
    partitions = [_cut_flat(group, world, alignment, trim) for group in groups]
    paddings = [[-value.numel() % alignment for value in group.values()] for group in groups]
    assert _merged(groups, partitions, 2, param_alignment_paddings=paddings) == _plain(groups)


@seeded
@given(groups_of_shapes, st.integers(1, 12))
def test_split_parameters_merge_at_any_world_size(shapes, world):
    groups = _numbered(shapes)
    assert _merged(groups, [_cut_each(group, world) for group in groups], 3) == _plain(groups)


@settings(seeded, max_examples=20)
@given(groups_of_shapes, st.integers(1, 5), st.sampled_from([2, 3]), st.data())
def test_a_partition_of_the_wrong_length_is_refused(shapes, world, stage, data):
    groups = _numbered(shapes)
    partitions = [_cut_each(group, world) if stage == 3 else _cut_flat(group, world, 1, "none") for group in groups]
    rank = data.draw(st.integers(0, world - 1))
    partitions[-1][rank] = torch.cat([partitions[-1][rank], torch.ones(1)])
    with pytest.raises(CheckpointError, match=f"rank_{rank}_.*a partition has"):
        _merged(groups, partitions, stage)


@st.composite
def _tilings(draw):
    """A shape cut in two again and again, on no grid, and then perhaps one chunk moved."""
    shape = tuple(draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)))
    chunks = [([0] * len(shape), list(shape))]
    for _ in range(draw(st.integers(0, 6))):
        (origin, sizes), axis = draw(st.sampled_from(chunks)), draw(st.integers(0, len(shape) - 1))
        kept = draw(st.integers(0, sizes[axis]))
        chunks.append((origin.copy(), sizes.copy()))
        chunks[-1][0][axis] += kept
        chunks[-1][1][axis] -= kept
        sizes[axis] = kept
    numbers = draw(st.sampled_from(draw(st.sampled_from(chunks))))
    axis = draw(st.integers(0, len(shape) - 1))
    numbers[axis] = max(0, numbers[axis] + draw(st.integers(-1, 1)))
    return shape, [Chunk(tuple(origin), tuple(sizes)) for origin, sizes in chunks]


@settings(seeded, max_examples=300)
@given(_tilings())
def test_chunks_pass_exactly_when_they_cover_each_item_once(tiling):
    shape, chunks = tiling
    counts = np.zeros([size + 2 for size in shape], int)
    for origin, sizes in chunks:
        counts[tuple(slice(start, start + size) for start, size in zip(origin, sizes, strict=True))] += 1
    is_exact = np.array_equal(counts, np.pad(np.ones(shape, int), (0, 2)))
    assert (coverage_fault(shape, chunks) is None) == is_exact
