import re
from pathlib import Path

import click
import pytest

from ckpt_doctor.cli.main import COMMANDS, main
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.limits import DEFAULTS

PROJECT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [PROJECT / "README.md", *PROJECT.glob("docs/**/*.md")]}
FLAGS_OF_EVERY_COMMAND = {"--json", "--limit"}  # commands.md describes them once.


def test_findings_md_has_exactly_the_codes_of_the_source():
    assert set(Code) == set(re.findall(r"^### (.+)", PAGES[PROJECT / "docs/reference/findings.md"], re.MULTILINE))


def test_limits_md_has_the_defaults():
    rows = re.findall(r"^\| `(.+?)` \| ([0-9,]+) \|", PAGES[PROJECT / "docs/reference/limits.md"], re.MULTILINE)

    assert {name: int(value.replace(",", "")) for name, value in rows} == DEFAULTS


def spellings_of_flags(name):
    command = main.get_command(click.Context(main), name)
    return [parameter.opts for parameter in command.params if isinstance(parameter, click.Option)]


def reference_of(name):
    """The sections whose heading starts with the command's name, each with its subsections."""
    sections = []
    for text in PAGES.values():
        text = re.sub(r"^```.*?^```", lambda block: block[0].replace("\n#", "\n #"), text, flags=re.M | re.S)
        for heading in re.finditer(rf"^(#+) `?{name}\b", text, re.MULTILINE | re.IGNORECASE):
            rest = text[heading.end() :]
            sections.append(re.split(rf"^#{{1,{len(heading[1])}}} ", rest, flags=re.MULTILINE)[0])
    return "\n".join(sections)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_documented_in_the_section_of_its_command(name):
    documented = {*re.findall(r"(?<![\w-])--?[a-z][a-z-]*", reference_of(name)), *FLAGS_OF_EVERY_COMMAND}

    assert [spellings for spellings in spellings_of_flags(name) if documented.isdisjoint(spellings)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_in_an_example_exists(name):
    examples = re.findall(rf"(?:ckpt-doctor |`){name} ([^`\n#|]*)", "\n".join(PAGES.values()))
    used = {flag for example in examples for flag in re.findall(r"(?<!\S)--[a-z-]+", example)}
    existing = {spelling for spellings in spellings_of_flags(name) for spelling in spellings}

    assert used | FLAGS_OF_EVERY_COMMAND <= {"--help", *existing}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", PAGES[page]):
        file, _, anchor = link.partition("#")
        target = (page.parent / file).resolve() if file else page
        headings = re.findall(r"^#+ (.+)", PAGES.get(target, ""), re.MULTILINE)
        assert target.exists(), link
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], link
