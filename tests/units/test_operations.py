"""Operations on recipes give what torch gives, whether the result is read or streamed."""

import pickle
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from ckpt_doctor import CheckpointError
from ckpt_doctor.converters.stream.run import write_outputs
from ckpt_doctor.converters.stream.schedule import Schedule
from ckpt_doctor.converters.stream.tasks import Sweep
from ckpt_doctor.converters.writers.base import Placement
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import BFLOAT16, FLOAT32
from ckpt_doctor.core.tensors.operations import concatenate, narrow, permute, placed, reshape, stack, unbind, zeros
from ckpt_doctor.core.tensors.reading import read_array
from ckpt_doctor.core.tensors.recipes import Box, LazyPieces, Run, Tensor
from tests.support.conversions import assert_identical


def storage_of(values):
    return Storage.holding(values.contiguous().numpy().tobytes(), "in")


def dense(values):
    return Tensor.filling(storage_of(values), FLOAT32, tuple(values.shape))


def in_runs(values, cuts):
    """As ZeRO holds a parameter: each stretch of its items in another storage."""
    runs = [
        Run(storage_of(torch.cat([torch.ones(2), part])), 2, len(part), start)
        for start, part in zip([0, *cuts], values.flatten().tensor_split(cuts), strict=True)
    ]
    return Tensor(FLOAT32, tuple(values.shape), runs, FLOAT32)


def numbers(shape, chance):
    return torch.rand(shape, generator=torch.Generator().manual_seed(chance.getrandbits(30)))


def random_source(shape, chance):
    kind = chance.choice(["dense", "runs", "runs", "strided", "zeros", "lazy"])
    if kind == "zeros":
        return zeros(FLOAT32, shape), torch.zeros(shape)
    if kind == "strided":
        strides = tuple(chance.choice([0, 1, 2, 3, 6, 12]) for _ in shape)
        base = numbers(4 + 12 * sum(shape), chance)
        box = Box(storage_of(base), 3, shape, strides, (0,) * len(shape), neg=chance.random() < 0.2)
        values = base.as_strided(shape, strides, 3)
        return Tensor(FLOAT32, shape, [box], FLOAT32), -values if box.neg else values
    values = numbers(shape, chance)
    if kind == "dense":
        return dense(values), values
    tensor = in_runs(values, sorted(chance.randint(0, values.numel()) for _ in range(3)))
    if kind == "lazy":
        return replace(tensor, pieces=LazyPieces(shape, lambda: tensor.pieces)), values
    return tensor, values


def random_shape_of(numel, chance):
    sizes = []
    for _ in range(chance.randint(0, 3)):
        sizes.append(chance.choice([size for size in range(1, 13) if numel % size == 0]))
        numel //= sizes[-1]
    if numel != 1:
        sizes.append(numel)
    chance.shuffle(sizes)
    return tuple(sizes)


def random_operation(tensor, values, chance):
    name = chance.choice(["narrow", "concatenate", "permute", "reshape", "reshape", "stack", "unbind"])
    if name == "reshape" or not tensor.shape:
        shape = random_shape_of(tensor.numel, chance)
        return reshape(tensor, shape), values.reshape(shape)
    axis = chance.randrange(-values.dim(), values.dim())
    if name == "narrow":
        size = tensor.shape[axis]
        length = chance.randint(1, size) if size and chance.random() < 0.95 else 0
        start = chance.randint(0, size - length)
        return narrow(tensor, axis, start, length), values.narrow(axis, start, length)
    if name == "unbind":
        index = chance.randrange(tensor.shape[axis]) if tensor.shape[axis] else None
        return (tensor, values) if index is None else (unbind(tensor, axis)[index], values.unbind(axis)[index])
    if name == "permute":
        axes = chance.sample(range(values.dim()), values.dim())
        return permute(tensor, axes), values.permute(axes)
    shape = list(tensor.shape)
    if name == "concatenate":
        shape[axis] = chance.randint(0, 3)
    parts = [(tensor, values), chance.choice([(tensor, values), *[random_source(tuple(shape), chance)] * 3])]
    chance.shuffle(parts)
    ours, theirs = (stack, torch.stack) if name == "stack" else (concatenate, torch.cat)
    tensors, arrays = zip(*parts, strict=True)
    return ours(tensors, axis), theirs(arrays, axis)


def streamed(tensors, folder):
    result = write_outputs([SafetensorsFile("out.safetensors", tensors)], folder)
    return load_file(folder / "out.safetensors"), result


def tasks_for(tensor):
    return list(Schedule([("out", Placement("w", tensor, 0))]).tasks(1))


@pytest.mark.parametrize("seed", range(4))
def test_any_chain_of_operations_equals_torchs(tmp_path, seed):
    chance = random.Random(seed)
    tensors, expected = {}, {}
    for chain in range(60):
        tensor, values = random_source(random_shape_of(chance.choice([1, 12, 24, 36, 60]), chance), chance)
        for step in range(6):
            tensor, values = random_operation(tensor, values, chance)
            tensors[f"{chain}.{step}"], expected[f"{chain}.{step}"] = tensor, values

    assert_identical({name: torch.from_numpy(read_array(tensor)) for name, tensor in tensors.items()}, expected)
    assert_identical(streamed(tensors, tmp_path)[0], expected)


def test_runs_joined_side_by_side_into_several_tiles_equal_torchs(tmp_path):
    halves = [numbers((1100, 1000), random.Random(seed)) for seed in range(2)]
    joined = concatenate([in_runs(half, [1234, 600_001]) for half in halves], 1).cast(BFLOAT16)

    assert len(tasks_for(joined)) > 1
    assert_identical(streamed({"w": joined}, tmp_path)[0], {"w": torch.cat(halves, 1).bfloat16()})


def test_padding_takes_the_stored_dtype_of_its_neighbour_and_is_not_unchecked(tmp_path):
    values = numbers((3, 2), random.Random(0))
    cast = dense(values).cast(BFLOAT16)
    padded = {str(axis): concatenate([zeros(BFLOAT16, (3, 2)), cast], axis) for axis in (0, 1)}

    found, _ = streamed(padded, tmp_path)

    assert_identical(found, {str(axis): torch.cat([0 * values, values], axis).bfloat16() for axis in (0, 1)})
    assert streamed({"w": zeros(FLOAT32, (1000,))}, tmp_path)[1].unchecked_bytes == 0


def test_resharding_takes_a_run_for_each_old_or_new_boundary():
    old, new = 512, 384
    parameters = [in_runs(torch.zeros(96, 16), list(range(3, 1536, 3))) for _ in range(3)]
    flat = concatenate([*(reshape(each, (-1,)) for each in parameters), zeros(FLOAT32, (384,))])

    shares = [narrow(flat, 0, rank * 13, 13) for rank in range(new)]

    assert all(share.is_made_of_runs for share in shares)
    assert sum(len(share.pieces) for share in shares) <= 3 * old + new


def test_fused_experts_are_split_and_fused_again_by_plain_copies(tmp_path):
    values = numbers((3, 512, 256), random.Random(0))
    fused = dense(values)
    gates, ups = narrow(fused, 1, 0, 256), narrow(fused, 1, 256, 256)
    experts = [[reshape(narrow(half, 0, index, 1), (256, 256)) for half in (gates, ups)] for index in range(3)]
    swapped = concatenate([ups, gates], 1)

    assert [len(half.runs()) for expert in experts for half in expert] == [1] * 6
    assert stack([concatenate(expert) for expert in experts]).pieces == fused.runs()
    assert all(isinstance(task, Sweep) for task in tasks_for(swapped))
    assert_identical(streamed({"w": swapped}, tmp_path)[0], {"w": values.roll(256, 1)})


def test_interleaved_heads_take_a_run_for_each_group():
    groups, heads, size, hidden = 4, 3, 8, 16
    values = numbers((groups * (heads + 2) * size, hidden), random.Random(0))

    query = reshape(narrow(reshape(dense(values), (groups, -1, hidden)), 1, 0, heads * size), (-1, hidden))

    assert [type(piece) for piece in query.pieces] == [Run] * groups
    assert torch.equal(torch.from_numpy(read_array(query)), values.view(groups, -1, hidden)[:, :24].flatten(0, 1))


def test_lazy_pieces_stay_unread_until_the_result_is_used():
    values, reads = torch.arange(6.0).view(2, 3), []
    lazy = Tensor(FLOAT32, (2, 3), LazyPieces((2, 3), lambda: reads.append(1) or dense(values).pieces), FLOAT32)

    result = stack([narrow(permute(lazy, (1, 0)), 0, 1, 2), zeros(FLOAT32, (2, 2))])

    assert not reads
    assert read_array(pickle.loads(pickle.dumps(result))).tolist() == [[[1, 4], [2, 5]], [[0, 0], [0, 0]]]
    assert reads == [1]


SIX = dense(torch.zeros(2, 3))
HELD = SIX.pieces[0].storage
MISFITS = {
    "no pieces": [],
    "a gap between runs": [Run(HELD, 0, 2, 0), Run(HELD, 3, 3, 3)],
    "a short run": [Run(HELD, 0, 5, 0)],
    "a long run": [Run(HELD, 0, 7, 0)],
    "a run twice": [Run(HELD, 0, 3, 0), Run(HELD, 0, 3, 0)],
    "a small box": placed(narrow(SIX, 1, 0, 2), (0, 0)),
    "a shifted box": placed(SIX, (0, 1)),
    "a box twice": placed(narrow(SIX, 0, 0, 1), (0, 0)) * 2,
    "a run and a box": [Run(HELD, 0, 3, 0), *SIX.pieces],
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_tensor_that_its_pieces_do_not_cover_exactly_cannot_be_built(name):
    with pytest.raises(ValueError, match="a tensor"):
        Tensor(FLOAT32, (2, 3), MISFITS[name], FLOAT32)
    with pytest.raises(ValueError, match="a tensor"):
        read_array(Tensor(FLOAT32, (2, 3), LazyPieces((2, 3), lambda: MISFITS[name]), FLOAT32))


def test_the_stream_fails_unless_it_wrote_every_byte(tmp_path):
    tensor = in_runs(torch.ones(6), [3])
    tensor.pieces.pop()

    with pytest.raises(RuntimeError, match="12 bytes of tensors were written where 24"):
        streamed({"w": tensor}, tmp_path)


BAD_CALLS = {
    "past the end": lambda: narrow(SIX, 1, 2, 2),
    "no such axis": lambda: narrow(SIX, 2, 0, 1),
    "an axis twice": lambda: permute(SIX, (0, 0)),
    "other items": lambda: reshape(SIX, (4, -1)),
    "other sizes": lambda: concatenate([SIX, reshape(SIX, (3, 2))]),
    "other dimensions": lambda: concatenate([SIX, zeros(FLOAT32, (2,))], 1),
    "other dtypes": lambda: stack([SIX, SIX.cast(BFLOAT16)]),
    "stored in other dtypes": lambda: stack([SIX, Tensor.filling(HELD, BFLOAT16, (2, 3)).cast(FLOAT32)]),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_arguments_that_do_not_fit_are_rejected(name):
    with pytest.raises(ValueError):
        BAD_CALLS[name]()


def test_interleaving_single_items_of_a_huge_tensor_is_refused_at_once():
    half = zeros(FLOAT32, (1 << 15, 1 << 15))

    with pytest.raises(CheckpointError, match="too many pieces"):
        reshape(stack([half, half], 2), (-1,))
