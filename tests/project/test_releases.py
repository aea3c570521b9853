"""Programs written against a release keep working: every fact of its surface must still hold. Additions pass.

Each file in releases/ is what surface.py printed for one release. Never edit one. To make a release, first add command
lines for its new commands and outputs to surface.py, then run this at the commit that is released:

    python tests/project/surface.py > tests/project/releases/VERSION.txt

With a checkout of an earlier release first on PYTHONPATH, the same command describes that release.
"""

from pathlib import Path

from tests.project.surface import facts

RELEASES = sorted(Path(__file__).parent.glob("releases/*.txt"))


def test_every_fact_of_every_release_still_holds():
    promised = {fact for release in RELEASES for fact in release.read_text().splitlines()}

    broken = sorted(promised - facts())

    assert promised
    assert not broken, "\n".join(["no longer true:", *broken])
