"""The summary of `reshard` as text."""

from collections.abc import Iterator

from ckpt_doctor.api.reshard import ReshardResult
from ckpt_doctor.cli.render.terminal import paragraph, print_help, say
from ckpt_doctor.converters.resharding.batch import ACCUMULATION, MICRO, Batch
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.text import counted, fold_numbers, human_bytes, listed

_MOST_SIZES = 8


def print_summary(result: ReshardResult) -> None:
    say(f"{'Would write' if result.dry_run else 'Wrote'} {result.path}", bold=True)
    step = "" if result.step is None else f"step {result.step}, "
    old, new = _layout(result.saved_stage, result.saved_world_size), _layout(result.stage, result.world_size)
    say(f"  {step}{human_bytes(result.bytes)}, {new} (was {old})")
    say(f"  from {result.source}")
    if result.left_out:
        paragraph(f"left out: {listed(fold_numbers(result.left_out), 20)}", "  ", hanging="    ")
    for note in result.notes:
        print_help("note", Help.of(note))
    say()
    say("Before you resume:", bold=True)
    for edit in (*result.config_edits, *_batch_advice(result)):
        paragraph(f"- {edit[0].upper()}{edit[1:]}.", "  ", hanging="    ")


def _layout(stage: int, world_size: int) -> str:
    return f"{f'ZeRO-{stage}' if stage else 'no DeepSpeed'} on {counted(world_size, 'GPU')}"


def _batch_advice(result: ReshardResult) -> Iterator[str]:
    batch = result.batch
    if batch is None and result.world_size == result.saved_world_size:
        yield f"keep {ACCUMULATION} as it was"
    elif batch is None:
        yield (
            f"multiply {ACCUMULATION} by {result.saved_world_size}/{result.world_size} to keep the global batch, "
            "which the save does not record. If that is no whole number, data order and learning rate change"
        )
    elif result.gradient_accumulation_steps is not None:
        yield (
            f"set {ACCUMULATION} to {result.gradient_accumulation_steps}. With {batch.micro_size} per GPU as before, "
            f"that keeps the global batch of {batch.global_size}"
        )
    else:
        yield from _without_a_fit(result, batch)


def _without_a_fit(result: ReshardResult, batch: Batch) -> Iterator[str]:
    nearest = sorted(batch.fitting_world_sizes, key=lambda size: abs(size - result.world_size))[:_MOST_SIZES]
    sizes = f". These numbers of GPUs would fit: {listed(sorted(nearest), _MOST_SIZES)}" if nearest else ""
    yield (
        f"no whole number for {ACCUMULATION} keeps the global batch of {batch.global_size} "
        f"with {batch.saved_micro_size} per GPU on {counted(result.world_size, 'GPU')}{sizes}"
    )
    if batch.micro_size is None:
        yield "with another global batch, the data order and the learning rate's schedule change without a warning"
        return
    setting = "per_device_train_batch_size" if result.loop == "trainer" else MICRO
    caveat = ". transformers up to 5.1 takes the former from trainer_state.json" if result.loop == "trainer" else ""
    yield f"to keep it here, set {setting} to {batch.micro_size} and {ACCUMULATION} to {batch.accumulation}{caveat}"
