"""Files of real second runs among those of the first."""

import shutil

import pytest


def _only(folder, glob):
    (file,) = folder.glob(glob)
    return file


@pytest.mark.parametrize(
    ("name", "glob", "other_run"),
    [
        ("zero1-w3-aligned", "*/*rank_0_*optim*", {"steps": 1}),
        ("zero1-w3-aligned", "*/*rank_2_*optim*", {"seed": 1}),
        ("zero1-w3-aligned", "*/mp_rank_00_model*", {"seed": 1}),
        ("zero1-w3-fp32-sgd", "*/*rank_1_*optim*", {"steps": 1}),
        ("zero2-w3-elastic", "*/*rank_1_*optim*", {"steps": 1}),
        ("zero3-w2-offload", "*/*rank_0_*optim*", {"steps": 1}),
        ("zero3-w2-offload", "*/*rank_1_*optim*", {"steps": 3}),
        ("zero3-w2-offload", "*/*rank_1_*model_states*", {"steps": 1}),
        ("zero3-w2-offload", "*/*rank_0_*model_states*", {"steps": 1}),
        ("moe-zero2-w2-frozen-experts", "*/*rank_1_*optim*", {"seed": 1}),
        ("moe-zero2-w2-frozen-experts", "*/layer_0_expert_3_*", {"seed": 1}),
        ("pipeline-zero1-w4", "*/layer_07-*", {"steps": 1}),
        ("pipeline-zero1-w4", "*/*rank_1_mp_rank_01_optim*", {"steps": 1}),
        ("dcp-fsdp1-w3", "__1_0.distcp", {"steps": 2}),
        ("dcp-fsdp2-w3-no-collectives", "__1_0.distcp", {"steps": 2}),
        ("rank-files-hsdp-w4", "model*rank_1.pt", {"steps": 2}),
    ],
)
def test_a_file_from_another_step_or_run_is_named(saved, copied, assert_refused, name, glob, other_run):
    path, _ = copied(name)
    shutil.copy(_only(saved(name, **other_run)[0], glob), _only(path, glob))
    assert_refused(path, "mixed-shards", None if name.startswith("rank-files") else _only(path, glob))


RANK_FILES = [
    ("zero1-w5-fp32-accumulation", "*/*rank_{}_*optim*"),
    ("zero3-w5-subgroups", "*/*rank_{}_*optim*"),
    ("zero3-w5-subgroups", "*/*rank_{}_*model_states*"),
    ("moe-zero0-w2-fp32", "*/layer_0_expert_{}_*"),
    ("rank-files-fsdp2-w5", "model*rank_{}.pt"),
    ("rank-files-fsdp1-w3", "model*rank_{}.pt"),
    ("dcp-fsdp1-w3", "__{}_0.distcp"),
]


@pytest.mark.parametrize(("name", "glob"), RANK_FILES)
def test_swapped_files_are_refused(copied, assert_refused, name, glob):
    path, _ = copied(name)
    first, second = (_only(path, glob.format(rank)) for rank in (0, 1))
    content = first.read_bytes()
    shutil.copy(second, first)
    second.write_bytes(content)
    assert_refused(path, "mixed-shards")


@pytest.mark.parametrize(
    ("name", "glob"),
    [
        ("zero3-w11", "*/*rank_10_*optim*"),
        ("zero3-w11", "*/*rank_10_*model_states*"),
        ("moe-zero2-w6-ep3", "*/layer_0_expert_11_*"),
        ("moe-zero0-w2-fp32", "*/layer_1_expert_1_*"),
        ("pipeline-zero1-w3-fp32", "*/mp_rank_02_model*"),
        ("pipeline-zero1-w3-fp32", "*/layer_08-*"),
        ("dcp-fsdp2-w3-no-collectives", "__2.metadata"),
        ("rank-files-mesh-w6", "model*rank_5.pt"),
    ],
)
def test_a_missing_file_is_named(copied, assert_refused, name, glob):
    path, _ = copied(name)
    lost = _only(path, glob)
    lost.unlink()
    assert_refused(path, "missing-file", lost)
