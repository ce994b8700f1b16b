"""Every page's commands and examples are run. `pages.py` says how a block is exempted."""

import pytest

from tests.docs.pages import PAGES, blocks
from tests.docs.reader import PATIENCE_S, follow

WITH_STEPS = [page for page in PAGES if any(block.to_run for block in blocks(page))]


@pytest.mark.slow
@pytest.mark.timeout(PATIENCE_S + 60)
@pytest.mark.parametrize("page", WITH_STEPS, ids=lambda page: page.stem)
def test_a_reader_who_follows_the_page_meets_no_error(page, tmp_path):
    follow(page, tmp_path)


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("```sh\nfalse\ntrue\n```", "status 1 in page.md:4"),
        ("```sh\nfalse | true\n```", "status 1 in page.md:4"),
        ("```sh\n(exit 7) &\ntrue &\n```", "status 7 in what ran in the background"),
        ("```python\nobs\n```", "(?s)page.md:4.*NameError"),
        ("```sh\necho redis://elsewhere.example:6379\n```", "No stand-in"),
        ("```\ntrue\n```", "page.md:4: the language must be"),
        ("<!-- not run: -->\n```sh\nfalse\n```", "is none of these marks"),
        ("<!-- not run: too far up -->\n\n```sh\nfalse\n```", "right above its fence"),
        ("<!-- not run (true): a reason -->\n```sh\ntrue\nfalse\n```", "status 1 in page.md:5"),
    ],
)
def test_a_broken_page_fails_with_its_place(block, complaint, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```sh\ntrue\n```\n{block}\n")
    with pytest.raises(AssertionError, match=complaint):
        follow(page, tmp_path)
