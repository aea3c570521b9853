"""Has the real Megatron save models of many shapes on the CPU, and holds `convert --to hf` against their logits.

pip install --no-deps --target DIR --python-version 3.12 --only-binary :all: megatron-core==0.18.2
PYTHONPATH=DIR python scripts/megatron_on_cpu/compare.py OUTPUT [CASE ...]
"""

import json
import multiprocessing
import os
import shutil
import sys
from multiprocessing.connection import wait
from pathlib import Path

import torch
from patches import import_megatron
from producer import produce
from transformers import AutoModelForCausalLM

import ckpt_doctor

TP, PP, EP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size", "--expert-model-parallel-size"
ETP = "--expert-tensor-parallel-size"
GROUPS = "--group-query-attention --num-query-groups"
UNTIED = "--untie-embeddings-and-output-weights"
MOE = "--moe-ffn-hidden-size 8 --moe-token-dispatcher-type alltoall --num-experts"
SHARED = "--add-qkv-bias --moe-shared-expert-intermediate-size 16 --moe-shared-expert-gate --moe-router-pre-softmax"
MODELS = {
    "llama-one-gpu": (1, "--num-layers 1 --num-attention-heads 3"),
    "mistral-five-heads": (1, "--num-layers 1 --num-attention-heads 5"),
    "llama3-tp3": (3, f"--num-layers 2 --num-attention-heads 6 {GROUPS} 3 {TP} 3 {UNTIED} --use-rope-scaling"),
    "llama-tp4-two-groups": (4, f"--num-layers 1 --num-attention-heads 8 {GROUPS} 2 {TP} 4 {UNTIED}"),
    "qwen2-tp2-dp2": (4, f"--num-layers 2 --num-attention-heads 6 {GROUPS} 2 {TP} 2 --add-qkv-bias"),
    "qwen3-pp3-uneven-tied": (
        3,
        f"--num-layers 5 --num-attention-heads 2 {GROUPS} 1 {PP} 3 --qk-layernorm "
        "--decoder-first-pipeline-num-layers 1",
    ),
    "llama-pp2-vpp3": (2, f"--num-layers 6 --num-attention-heads 2 {PP} 2 --num-layers-per-virtual-pipeline-stage 1"),
    "llama-pp2-layout": (
        2,
        f"--num-layers 4 --num-attention-heads 2 {PP} 2 --pipeline-model-parallel-layout E|tt|tt|L",
    ),
    "mixtral-pp2-ep2": (4, f"--num-layers 2 --num-attention-heads 2 {PP} 2 {EP} 2 {MOE} 4 {UNTIED}"),
    "mixtral-tp4-etp2-ep2": (4, f"--num-layers 1 --num-attention-heads 4 {TP} 4 {ETP} 2 {EP} 2 {MOE} 6"),
    "qwen2moe-tp2-etp1-ep2": (2, f"--num-layers 2 --num-attention-heads 4 {TP} 2 {ETP} 1 {EP} 2 {MOE} 4 {SHARED}"),
    "qwen3moe-tp2-etp1-ep4-dense-layers": (
        4,
        f"--num-layers 3 --num-attention-heads 4 {TP} 2 {ETP} 1 {EP} 4 {MOE} 4 --qk-layernorm --moe-layer-freq 2",
    ),
    "qwen3moe-tp2-etp1": (2, f"--num-layers 2 --num-attention-heads 2 {TP} 2 {ETP} 1 {MOE} 3 --qk-layernorm"),
}
TRAINED = "--bf16 --lr 0 --weight-decay 0 --clip-grad 0"
RUNS = {
    "llama-pp2-dp2-distributed-adam": (4, f"--num-layers 2 --num-attention-heads 2 {PP} 2 --use-distributed-optimizer"),
    "mixtral-ep2-distributed-adam": (
        2,
        f"--num-layers 1 --num-attention-heads 2 {EP} 2 {MOE} 2 --use-distributed-optimizer",
    ),
    "llama-tp2-adam": (2, f"--num-layers 1 --num-attention-heads 2 {TP} 2"),
    "mixtral-ep2-adam": (2, f"--num-layers 1 --num-attention-heads 2 {EP} 2 {MOE} 2"),
}
CASES = {
    f"{format}-{name}": (world, f"{flags} {extra} --ckpt-format {format}")
    for cases, extra in ((MODELS, "--no-save-optim"), (RUNS, TRAINED))
    for name, (world, flags) in cases.items()
    for format in ("torch_dist", "torch")
}


def _rank(rank, world, folder, flags):
    with (folder / f"{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    produce(rank, world, folder, flags)


def save(folder, world, flags):
    """Fork the ranks. Gives the end of the log of the first that fails, or None."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(rank, world, folder, flags)) for rank in range(world)]
    for process in ranks:
        process.start()
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        for rank in map(running.pop, wait(list(running))):
            ranks[rank].join()
            if ranks[rank].exitcode:
                for process in ranks:
                    process.kill()
                return (folder / f"{rank}.log").read_text()[-700:]
    return None


def judge(folder):
    """What is wrong with the scan or the export, or None."""
    errors = [each for each in ckpt_doctor.scan(folder / "input").findings if each.severity == "error"]
    if errors:
        return f"scan: {errors[0].message}"
    try:
        ckpt_doctor.convert(folder / "input", to="hf", output=folder / "hf")
    except ckpt_doctor.CheckpointError as failure:
        return f"refused: {failure}"
    live = json.loads((folder / "logits.json").read_text())
    model, loading = AutoModelForCausalLM.from_pretrained(folder / "hf", dtype=torch.float32, output_loading_info=True)
    with torch.no_grad():
        gap = (model(torch.tensor(live["input_ids"])).logits - torch.tensor(live["logits"])).abs().max().item()
    return (
        f"{loading}, and the logits differ by {gap:.2g}" if any(loading.values()) or not gap <= live["atol"] else None
    )


def save_all(output, names):
    """It runs in a process of its own, since the patches for Megatron would change what transformers computes."""
    import_megatron()
    for name in names:
        folder = output / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if log := save(folder, *CASES[name]):
            (folder / "failure.txt").write_text(log)


def main(output, *names):
    output, names = Path(output).absolute(), names or list(CASES)
    torch.set_num_threads(1)
    saver = multiprocessing.get_context("fork").Process(target=save_all, args=(output, names))
    saver.start()
    saver.join()
    failed = bool(saver.exitcode)
    for name in names:
        failure = output / name / "failure.txt"
        fault = f"Megatron failed: {failure.read_text()}" if failure.exists() else judge(output / name)
        print(f"{name}: {fault or 'ok'}", flush=True)
        failed |= bool(fault)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
