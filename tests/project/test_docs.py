import re
from pathlib import Path

import click
import pytest

from ckpt_doctor.cli.main import COMMANDS, main
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.limits import DEFAULTS

PROJECT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [PROJECT / "README.md", *PROJECT.glob("docs/*.md")]}


def test_findings_md_has_exactly_the_codes_of_the_source():
    assert set(Code) == set(re.findall(r"^### (.+)", PAGES[PROJECT / "docs/findings.md"], re.MULTILINE))


def test_limits_md_has_the_defaults():
    rows = re.findall(r"^\| `(.+?)` \| ([0-9,]+) \|", PAGES[PROJECT / "docs/limits.md"], re.MULTILINE)

    assert {name: int(value.replace(",", "")) for name, value in rows} == DEFAULTS


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_documented_and_every_documented_flag_exists(name):
    command, text = main.get_command(click.Context(main), name), "\n".join(PAGES.values())
    options = [parameter.opts for parameter in command.params if isinstance(parameter, click.Option)]
    examples = re.findall(rf"(?:ckpt-doctor |`){name} ([^`\n#|]*)", text)
    used = {flag for example in examples for flag in re.findall(r"(?<!\S)--[a-z-]+", example)}

    assert [spellings for spellings in options if not any(f"`{s}" in text or f" {s}" in text for s in spellings)] == []
    assert used <= {"--help", *(spelling for spellings in options for spelling in spellings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", PAGES[page]):
        file, _, anchor = link.partition("#")
        target = (page.parent / file).resolve() if file else page
        headings = re.findall(r"^#+ (.+)", PAGES.get(target, ""), re.MULTILINE)
        assert target.exists(), link
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], link
