"""Random object trees: our verdict against the real load. CKPT_DOCTOR_TREES=10000 makes it the long run."""

import collections
import os

import pytest

from ckpt_doctor import allowlist
from tests.support import real_torch
from tests.support.random_objects import save_random

TREES = int(os.environ.get("CKPT_DOCTOR_TREES", "400"))


@pytest.mark.filterwarnings("ignore")
def test_verdict_needs_and_code_agree_with_real_torch(tmp_path):
    path, seen, disagreements = tmp_path / "tree.pt", collections.Counter(), []
    for seed in range(TREES):
        save_random(seed, path)
        truth = real_torch.truth(path)
        result = allowlist(path, torch=real_torch.RELEASE, trust="*")
        (ours,) = result.files
        seen[truth[0]] += 1
        if (ours.verdict, ours.needs) != truth or result.complete != (truth[0] != "needs-rewrite"):
            disagreements.append((seed, truth[0], ours.verdict, set(ours.needs) ^ set(truth[1]), result.left_out))
        elif result.complete:
            real_torch.load_after(result.code, path)
            stood_in = allowlist(path, torch=real_torch.RELEASE, stand_ins=True)
            assert stood_in.complete, seed
            real_torch.load_after(stood_in.code, path)

    print(dict(seen))
    assert disagreements == []
    assert min(seen[verdict] for verdict in ("loads", "needs-allowlist", "needs-rewrite")) > TREES / 10
