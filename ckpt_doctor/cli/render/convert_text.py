"""The summary of `convert` as text."""

from ckpt_doctor.api.convert import ConvertResult
from ckpt_doctor.cli.render.terminal import paragraph, print_help, say
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.text import counted, fold_numbers, human_bytes, human_count, listed

_MOST_CHANGES = 40


def print_summary(result: ConvertResult) -> None:
    say(f"{'Would write' if result.dry_run else 'Wrote'} {result.path}", bold=True)
    amounts = f"{counted(result.tensors, 'tensor')}, {human_count(result.parameters)} parameters, "
    say(f"  {amounts if result.tensors else ''}{human_bytes(result.bytes)}")
    say(f"  from {result.source}")
    if not result.path.endswith(result.files[0]) or len(result.files) > 1:
        paragraph(f"files: {listed(fold_numbers(result.files), 20)}", "  ", hanging="    ")
    if result.left_out:
        paragraph(f"left out: {listed(fold_numbers(result.left_out), 20)}", "  ", hanging="    ")
    for change in result.changes[:_MOST_CHANGES]:
        paragraph(f"changed: {change}", "  ", hanging="    ")
    if len(result.changes) > _MOST_CHANGES:
        say(f"  and {len(result.changes) - _MOST_CHANGES:,} more changes, which --json lists")
    if result.unchecked_bytes:
        say(f"  {human_bytes(result.unchecked_bytes)} of weights had no checksum to be verified against")
    for note in result.notes:
        print_help("note", Help.of(note))
