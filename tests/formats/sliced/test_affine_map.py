"""AutoTP's map, with the cuts that DeepSpeed's own functions make of random shapes."""

import random

import pytest
import torch
from deepspeed.checkpoint import affine

from ckpt_doctor import scan
from tests.support.conversions import assert_identical, converted, error_codes, refusal_of


def _widths(rng, total, ranks):
    """Uneven, and sometimes empty."""
    edges = [0, *sorted(rng.randint(0, total) for _ in range(ranks - 1)), total]
    return [edges[rank + 1] - edges[rank] for rank in range(ranks)]


def _random_map(rng, ranks):
    shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 3))]
    axis = rng.randrange(len(shape))
    sizes = [rng.randint(1, 7) for _ in range(rng.randint(1, 3))]
    shape[axis] = sum(sizes)
    kind = rng.choice(["replicated", "split", "fused", "segments", "blocks"])
    if kind == "replicated":
        return affine.replicated_map(shape, ranks)
    if kind == "split":
        return affine.contiguous_split_map(shape, _widths(rng, shape[axis], ranks), axis)
    if kind == "fused":
        return affine.sub_param_map(shape, sizes, [_widths(rng, size, ranks) for size in sizes], axis)
    if kind == "segments":
        segments = [(size, rng.random() < 0.5) for size in sizes]
        widths = [_widths(rng, size, ranks) for size, is_replicated in segments if not is_replicated]
        return affine.segmented_map(shape, segments, axis, ranks, widths)
    shape[axis] = 4 * ranks
    blocks = rng.sample(range(2 * ranks), 2 * ranks)
    return affine.block_gather_map(shape, {rank: blocks[rank::ranks] for rank in range(ranks)}, 2, axis)


def _slice(whole, cut, rank):
    part = torch.empty(cut.shard_shapes[rank])
    for piece in cut.pieces_by_rank[rank]:
        piece.dest_view(part).copy_(piece.source_view(whole))
    return part


def _save(folder, cuts, ranks, edit=lambda rank, content: None):
    """Write what a run without ZeRO saves, and give the tag and the whole weights."""
    wholes = {name: torch.randn(cut.logical_shape) for name, cut in cuts.items()} | {"mask": torch.randn(3)}
    tag = folder / "global_step1"
    tag.mkdir()
    for rank in range(ranks):
        entries = {f"^{name}$".replace(".", r"\."): cut.to_dict() for name, cut in cuts.items()}
        content = {
            "module": {name: _slice(wholes[name], cut, rank) for name, cut in cuts.items()} | {"mask": wholes["mask"]},
            "buffer_names": ["mask"],
            "mp_world_size": ranks,
            "ds_config": {"tensor_parallel": {"autotp_size": ranks}},
            "universal_checkpoint_info": {"affine_map": {"version": 1, "params": entries}},
        }
        edit(rank, content)
        torch.save(content, tag / f"mp_rank_{rank:02}_model_states.pt")
    return tag, wholes


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_any_cut_is_undone(tmp_path, ranks):
    rng = random.Random(ranks)
    torch.manual_seed(ranks)

    tag, wholes = _save(tmp_path, {f"layer{n}.weight": _random_map(rng, ranks) for n in range(25)}, ranks)

    assert_identical(converted(tag), wholes)


CUTS = {
    "norm.weight": affine.replicated_map([4096], 3),
    "up.weight": affine.contiguous_split_map([5, 4], [2, 2, 1], 0),
    "rows.weight": affine.segmented_map([8, 3], [(6, False), (2, True)], 0, 3, [[2, 2, 2]]),
    "columns.weight": affine.segmented_map([3, 8], [(6, False), (2, True)], 1, 3, [[2, 2, 2]]),
}


@pytest.mark.parametrize("name", ["norm.weight", "rows.weight", "columns.weight", "mask"])
def test_replicas_that_differ_in_one_value_are_refused_by_name(tmp_path, name):
    def edit(rank, content):
        content["module"][name] = content["module"][name].clone()
        content["module"][name].view(-1)[-1] += rank == 0

    tag, _ = _save(tmp_path, CUTS, 3, edit)

    refusal = refusal_of(tag)
    assert (refusal.code, refusal.path) == ("mixed-shards", str(tag / "mp_rank_00_model_states.pt"))
    assert name in refusal.message
    assert error_codes(tag) == ["mixed-shards"]


def _entries(info):
    return info["affine_map"]["params"]


def _piece(info):
    return _entries(info)[r"^up\.weight$"]["ranks"][1]["pieces"][0]


@pytest.mark.parametrize(
    ("edit", "code", "words"),
    [
        (lambda info: info.pop("affine_map"), "unsupported-layout", "has no map"),
        (lambda info: info["affine_map"].update(version=2), "unsupported-layout", "version 2"),
        (lambda info: _entries(info).pop(r"^up\.weight$"), "unsupported-layout", "up.weight"),
        (
            lambda info: _entries(info).update({"^up.*$": _entries(info).pop(r"^up\.weight$")}),
            "unsupported-layout",
            "up.",
        ),
        (
            lambda info: info.update(autotp_unsupported_parameter_patterns={r"^up\.weight$": "interleaved"}),
            "unsupported-layout",
            "up.weight: interleaved",
        ),
        (lambda info: _piece(info).update(scale=0.5), "unsupported-layout", "up.weight multiplied by 0.5"),
        (lambda info: _piece(info).update(source=[8, [1, 2]]), "unsupported-layout", "up.weight"),
        (lambda info: _piece(info).update(source=[0, [4, 1]]), "corrupt", "up.weight has holes"),
        (lambda info: _piece(info).update(source=[4, [4, 1]]), "corrupt", "overlap"),
        (lambda info: _piece(info).update(dest=[4, [4, 1]]), "corrupt", "outside"),
        (lambda info: _piece(info).update(shape="wide"), "corrupt", "malformed"),
        (lambda info: _piece(info).update(source=[1 << 70, [4, 1]]), "corrupt", "malformed"),
    ],
)
def test_a_map_that_cannot_be_followed_is_refused(tmp_path, edit, code, words):
    tag, _ = _save(tmp_path, CUTS, 3, lambda rank, content: edit(content["universal_checkpoint_info"]))

    refusal = refusal_of(tag)

    assert refusal.code == code
    assert words in refusal.message
    assert ("_consolidated_16bit_state_dict" in refusal.help) == (code == "unsupported-layout")
    assert [(each.kind, each.convertible) for each in scan(tag).checkpoints] == [("deepspeed-tensor-parallel", False)]


def test_a_slice_of_another_shape_is_refused(tmp_path):
    tag, _ = _save(tmp_path, CUTS, 3, lambda rank, content: content["module"].update({"up.weight": torch.randn(2, 4)}))

    refusal = refusal_of(tag)

    assert (refusal.code, refusal.path) == ("mixed-shards", str(tag / "mp_rank_02_model_states.pt"))
