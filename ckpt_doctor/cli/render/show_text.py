"""The report of `show` as text."""

import os

from rich.console import Console

from ckpt_doctor.analyzer.saves import Row
from ckpt_doctor.analyzer.show.curves import TrainerReport
from ckpt_doctor.analyzer.show.report import ShowReport
from ckpt_doctor.analyzer.show.saves import ByteShares, StepReport
from ckpt_doctor.cli.render.run_table import print_run_table
from ckpt_doctor.cli.render.show_plot import plot
from ckpt_doctor.cli.render.show_tree import values_tree, weights_tree
from ckpt_doctor.cli.render.terminal import paragraph, print_finding, say, width
from ckpt_doctor.core.text import common_folder, counted, human_bytes, human_count

_MOST_FINDINGS = 3


def print_report(report: ShowReport, everything: bool) -> None:
    console = Console(width=width(), color_system=None if os.environ.get("NO_COLOR") else "auto")
    if report.checkpoints:
        _print_saves(report.checkpoints, everything)
    if report.kind != "folder" or not report.checkpoints:
        if report.checkpoints:
            say()
        _print_heading(report)
    if report.tensors:
        say()
        _draw(console, weights_tree(report.tensors, console.width, everything))
    if report.values is not None or (report.key and not report.tensors):
        say()
        title = "Beside the weights" if report.bytes else report.key or "Contents"
        _draw(console, values_tree(title, report.values))
    if report.bytes:
        say()
        _print_shares(report.bytes)
    if report.trainer:
        _print_trainer(report.trainer, console)
    for finding in report.findings[:_MOST_FINDINGS]:
        say(err=True)
        print_finding(finding, err=True)
    if (rest := len(report.findings) - _MOST_FINDINGS) > 0:
        say(f"and {counted(rest, 'more error')}, which scan lists", err=True)


def _draw(console: Console, drawing: object) -> None:
    """rich pads its lines, which shows in a file or a diff."""
    with console.capture() as captured:
        console.print(drawing)
    print("\n".join(line.rstrip() for line in captured.get().split("\n")), end="", flush=True)


def _print_saves(saves: list[StepReport], everything: bool) -> None:
    folder = common_folder([save.path for save in saves]).removesuffix("/")
    say(f"{counted(len(saves), 'checkpoint')} in {folder or '.'}", bold=True)
    rows = [
        Row(each.path, each.bytes, each.state, each.is_good, loss=each.loss, eval_loss=each.eval_loss) for each in saves
    ]
    print_run_table(rows, everything=everything)


def _print_heading(report: ShowReport) -> None:
    say(report.path, bold=True)
    words = report.description + ("" if report.step is None else f", step {report.step:,}")
    if report.tensors:
        place = f" at {report.key}" if report.key else ""
        words += f": {counted(len(report.tensors), 'tensor')}{place}, {human_count(report.parameters)} parameters"
        if any(tensor.trainable is not None for tensor in report.tensors):
            trainable = sum(tensor.parameters for tensor in report.tensors if tensor.trainable and not tensor.tied_to)
            words += f", {'all' if trainable == report.parameters else human_count(trainable)} trainable"
    paragraph(words, hanging="  ")
    for remark in report.remarks:
        paragraph(remark, "  ", hanging="    ")


def _print_shares(shares: ByteShares) -> None:
    sizes = {"weights": shares.weights, "copies": shares.copies, "optimizer": shares.optimizer, "the rest": shares.rest}
    total = sum(sizes.values())
    say(f"{human_bytes(total)} in all", bold=True)
    for label, size in sizes.items():
        if size:
            say(f"  {label:9}  {human_bytes(size):>8}  {size / total:4.0%}")


def _print_trainer(trainer: TrainerReport, console: Console) -> None:
    progress = [] if trainer.step is None else [f"step {trainer.step:,.0f}"]
    if progress and trainer.max_steps:
        progress[0] += f" of {trainer.max_steps:,.0f}"
    progress += [] if trainer.epoch is None else [f"epoch {trainer.epoch:.4g}"]
    say()
    say(f"Trainer: {', '.join(progress) or 'no step recorded'}", bold=True)
    if trainer.best_metric is not None:
        say(f"best metric {trainer.best_metric:.6g}" + (f", in {best}" if (best := trainer.best_checkpoint) else ""))
    for name, curve in trainer.curves.items():
        broken = [step for step, value in curve if value is None]
        say()
        say(f"{name}, last {'not finite' if (last := curve[-1][1]) is None else f'{last:.4g}'}", bold=True)
        if len(curve) > 1:
            for line in plot(curve, console.width, console.options.ascii_only):
                say(line)
        if broken:
            say(f"! NaN or infinite {counted(len(broken), 'time')}, first at step {broken[0]:,.0f}", fg="red")
