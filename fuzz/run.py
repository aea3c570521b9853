"""python -m fuzz.run TARGET FOLDER [libFuzzer's flags, such as -max_total_time=600]

Needs atheris. FOLDER gets the corpus, and any input that fails.
"""

import subprocess
import sys
from pathlib import Path

import atheris

WRITE_SEEDS = """
import pathlib, sys
from fuzz.seeds import seeds
for number, seed in enumerate(seeds(sys.argv[1])): pathlib.Path(sys.argv[2], f"seed-{number}").write_bytes(seed)
"""

if __name__ == "__main__":
    target, folder, *flags = sys.argv[1:]
    corpus = Path(folder, target)
    if not corpus.exists():
        corpus.mkdir(parents=True)
        # In another process, so that torch's memory does not count against the fuzzer's limit.
        subprocess.run([sys.executable, "-c", WRITE_SEEDS, target, corpus], check=True)
    with atheris.instrument_imports(include=["ckpt_doctor"]):
        import ckpt_doctor.converters.writers.torch.file
        import ckpt_doctor.loaders.formats.containers.exported
        import ckpt_doctor.loaders.layouts.hub_shards  # noqa: F401
        from ckpt_doctor import convert, repair, scan  # noqa: F401
        from fuzz.targets import TARGETS
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", "-timeout=20", *flags], TARGETS[target])
    atheris.Fuzz()
