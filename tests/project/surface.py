"""Lists what programs can rely on in the ckpt-doctor that is first on the import path, one fact a line.

A fact is worded so that no addition makes it false. This file uses nothing else of the tests, so that it also runs on
a checkout of an earlier release.
"""

import dataclasses
import inspect
import json
import os
import re
import shlex
import shutil
import tempfile
import types
import typing
from pathlib import Path

import click
import numpy as np
from click.testing import CliRunner
from safetensors.numpy import save_file

import ckpt_doctor
from ckpt_doctor.cli.main import main
from ckpt_doctor.core.limits import DEFAULTS

PROJECT = Path(ckpt_doctor.__file__).parents[1]
FIXTURES = PROJECT / "tests/fixtures"
INPUTS = {"run": "hf-plain-llama", "crashed": "hf-crash-tensor-plain", "zero": "zero2-w2-bf16"}
COMMAND_LINES = [
    "scan run --torch 2.13 --json",
    "scan run --torch 2.13 --fail-on warning",
    "scan crashed --torch 2.13 --format json",
    "scan crashed --torch 2.13 --format sarif",
    "scan crashed --fail-on never",
    "scan absent.pt",
    "scan run --no-such-flag",
    "scan run --limit no-such-limit=1 --json",
    "allowlist zero --torch 2.13 --json",
    "allowlist cut.pt --torch 2.13 --format json",
    "convert zero --to safetensors -o out --json",
    "convert zero --to safetensors -o out",
    "convert zero --to torch -o out.pt --dry-run --json",
    "convert cut.pt -o cut.safetensors --json",
    "convert zero --to torch --with-state",
    "convert run/checkpoint-4 --to hf -o hf --json",
    "reshard zero --world-size 3 -o resharded --json",
    "reshard zero --world-size 3 -o resharded",
    "repair crashed --torch 2.13 --json",
    "repair crashed --torch 2.13 -o repaired --json",
    "repair bare --torch 2.13 --json",
    "repair crashed -o both --in-place",
    "latest run --json",
    "latest crashed --json",
    "latest bare --json",
    "show run --json",
    "show run/checkpoint-4 --stats --json",
    "show zero --json",
    "show cut.pt",
    "diff zero out --json",
    "diff run/checkpoint-2 run/checkpoint-4 --json",
    "diff zero cut.pt --json",
]
# Their keys come from the checkpoint, not from the program.
_FREE_FORM_FIELDS = ("values", "sources")


def facts():
    with tempfile.TemporaryDirectory() as scratch:
        runs = list(_facts_of_runs(Path(scratch)))
    return {*_facts_of_commands(), *_facts_of_exports(), *_facts_of_names(), *runs}


def _facts_of_commands():
    context = click.Context(main)
    yield from _facts_of_command("ckpt-doctor", main)
    for name in main.list_commands(context):
        yield from _facts_of_command(name, main.get_command(context, name))


def _facts_of_command(name, command):
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    required_flags = [option.opts[0] for option in options if option.required]
    yield f"command {name} requires {sum(each.required for each in arguments)} arguments and the flags {required_flags}"
    for position, argument in enumerate(arguments):
        yield from _facts_of_parameter(f"argument {position} of {name}", argument)
    for option in options:
        for spelling in option.opts:
            yield from _facts_of_parameter(f"flag {name} {spelling}", option)


def _facts_of_parameter(label, parameter):
    yield f"{label} has the type {parameter.type.name}"
    for choice in getattr(parameter.type, "choices", ()):
        yield f"{label} accepts {choice}"
    if isinstance(parameter.type, click.IntRange):
        yield f"{label} accepts {parameter.type.min} to {parameter.type.max}"
    if parameter.multiple or parameter.nargs == -1:
        yield f"{label} is repeatable"
    elif getattr(parameter, "is_flag", False):
        yield f"{label} is a switch that is {'on' if parameter.default is True else 'off'} by default"
    else:
        yield f"{label} defaults to {parameter.to_info_dict()['default']!r}"


def _facts_of_exports():
    for name in ckpt_doctor.__all__:
        export = getattr(ckpt_doctor, name)
        yield from _facts_of_signature(name, export)
        if inspect.isclass(export):
            yield from _facts_of_class(name, export)
        else:
            yield from _facts_of_type(f"{name}()", typing.get_type_hints(export)["return"])


def _facts_of_signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"function {name} requires {[each.name for each in named if each.default is each.empty]}"
    for position, parameter in enumerate(named):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"function {name} takes {parameter.name} at position {position}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"function {name} takes {parameter.name} by name"
        if parameter.default is not parameter.empty:
            yield f"function {name} takes {parameter.name}, which defaults to {parameter.default!r}"


def _facts_of_class(name, cls):
    for base in cls.__mro__[1:-1]:
        if not base.__module__.startswith("ckpt_doctor"):
            yield f"class {name} derives from {base.__name__}"
    for attribute in dir(cls):
        is_public = not attribute.startswith("_") or attribute in ("__enter__", "__exit__")
        if is_public and attribute not in dir(Exception):  # Those differ between releases of Python.
            yield f"class {name} has {attribute}"


def _facts_of_type(label, hint):
    """Results are described by their structure, because the names of their classes are not public."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    members = typing.get_args(hint) if is_union else [hint]
    yield f"result {label} is {' or '.join(sorted(map(_kind_of, members)))}"
    for member in members:
        if dataclasses.is_dataclass(member):
            yield from _facts_of_record(label, member)
        elif typing.get_origin(member) is list:
            yield from _facts_of_type(f"{label}[]", typing.get_args(member)[0])
        elif _kind_of(member) == "Mapping":
            yield from _facts_of_class(label, member)


def _facts_of_record(label, record):
    hints = typing.get_type_hints(record)
    for field in dataclasses.fields(record):
        yield from _facts_of_type(f"{label}.{field.name}", hints[field.name])
    for name, _ in inspect.getmembers(record, lambda member: isinstance(member, property)):
        if not name.startswith("_"):
            yield f"result {label} has {name}"


def _kind_of(hint):
    cls = typing.get_origin(hint) or hint
    if dataclasses.is_dataclass(cls):
        return "record"
    for kind in (type(None), bool, int, float, str, list, tuple, dict, Path, typing.Mapping):
        if inspect.isclass(cls) and issubclass(cls, kind):
            return kind.__name__
    return "anything"


def _facts_of_names():
    # test_docs.py holds this page to the codes in the source.
    for code in re.findall(r"^### (.+)", (PROJECT / "docs/reference/findings.md").read_text(), re.MULTILINE):
        yield f"code {code}"
    for name in DEFAULTS:
        yield f"limit {name}"
    for description in FIXTURES.glob("*/expected.json"):
        case = description.parent
        report = ckpt_doctor.scan(case / json.loads(description.read_text())["target"], torch="2.13")
        for checkpoint in report.checkpoints:
            yield f"kind {checkpoint.kind} is found in {case.name}"
        for file in report.files:
            yield f"format {file.format} can have the verdict {file.verdict}"


def _facts_of_runs(folder):
    _make_inputs(folder)
    previous = os.getcwd()
    os.chdir(folder)
    try:
        results = [CliRunner().invoke(main, shlex.split(line), catch_exceptions=False) for line in COMMAND_LINES]
    finally:
        os.chdir(previous)
    for line, result in zip(COMMAND_LINES, results, strict=True):
        yield f"exit code of `{line}` is {result.exit_code}"
        if "json" in line or "sarif" in line:
            document = json.loads(result.stdout)
            is_refusal = document.keys() == {"schema_version", "findings"}
            name = "sarif" if "sarif" in line else line.split()[0]
            yield from _facts_of_json(f"{name} refusal " if is_refusal else f"{name} ", document)


def _make_inputs(folder):
    for name, case in INPUTS.items():
        shutil.copytree(FIXTURES / case / "input", folder / name)
    (folder / "cut.pt").write_bytes((folder / "run/checkpoint-4/optimizer.pt").read_bytes()[:200])
    (folder / "bare").mkdir()
    (folder / "bare/config.json").write_text("{}")
    save_file({"w": np.ones(3)}, folder / "bare/model.safetensors", metadata={"by": "a script"})


def _facts_of_json(label, value):
    if value is not None:
        yield f"json {label.strip()} can be {type(value).__name__}"
    if isinstance(value, list):
        for item in value:
            yield from _facts_of_json(f"{label}[]", item)
    elif isinstance(value, dict) and not label.endswith(_FREE_FORM_FIELDS):
        for key, item in value.items():
            yield f"json {label}.{key} exists"
            yield from _facts_of_json(f"{label}.{key}", item)
        if "code" in value and "path" in value:
            yield f"code {value['code']}"
        if "schema_version" in value:
            yield f"json {label}.schema_version is {value['schema_version']}"


if __name__ == "__main__":
    print(*sorted(facts()), sep="\n")
