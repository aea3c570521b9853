import subprocess
import sys
from pathlib import Path

from tests.support.cases import expected, hashes, target

PROJECT = Path(__file__).parents[2]


def test_a_wheel_does_the_main_job_outside_the_checkout_with_no_torch(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, PROJECT).returncode == 0
    run(sys.executable, "-m", "venv", "venv")
    assert run("venv/bin/pip", "install", "--no-compile", next(tmp_path.glob("*.whl"))).returncode == 0
    checkpoint = target("hf-zero3-w8-llama")

    assert "No module named 'torch'" in run("venv/bin/python", "-c", "import torch").stderr
    assert "needs an allowlist" in run("venv/bin/ckpt-doctor", "scan", checkpoint, "--torch", "2.13").stdout
    assert "LossScaler" in run("venv/bin/ckpt-doctor", "allowlist", checkpoint, "--torch", "2.13").stdout
    assert "prints the code" in run("venv/bin/ckpt-doctor", "scan", checkpoint, "--format", "sarif").stdout
    assert run("venv/bin/ckpt-doctor", "convert", checkpoint, "--to", "safetensors", "-o", "out").returncode == 0
    assert hashes(tmp_path / "out") == expected("hf-zero3-w8-llama")["weights"]
    assert "[remote]" in run("venv/bin/ckpt-doctor", "show", "s3://bucket/model.pt").stderr
    assert "[cluster]" in run("venv/bin/ckpt-doctor", "convert", checkpoint, "--dask", "tcp://127.0.0.1:1").stderr
    assert list(tmp_path.glob("venv/lib/*/site-packages/ckpt_doctor/py.typed"))
