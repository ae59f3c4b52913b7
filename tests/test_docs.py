"""The manual agrees with the code."""

import re

from baton.references import pages
from tests.server import ROOT


def test_the_reference_pages_are_current():
    for path, content in pages(ROOT / "docs").items():
        assert path.read_text() == content, "run: python -m baton.references"


def test_links_lead_somewhere_and_every_page_is_in_the_readme():
    linked = set()
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
            if page.name == "README.md":
                linked.add(ROOT / target)
    assert set(ROOT.glob("docs/*.md")) <= linked
