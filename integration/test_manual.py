"""The manual's Python blocks and the examples run as written, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def program(path):
    text = path.read_text()
    return (
        text if path.suffix == ".py" else "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", text))
    )


@pytest.mark.parametrize(
    "path",
    [path for path in [*PAGES, *sorted(ROOT.glob("examples/*.py"))] if program(path)],
    ids=lambda path: str(path.relative_to(ROOT)),
)
def test_code_runs(path, tmp_path):
    script = tmp_path / "from_the_manual.py"
    script.write_text(program(path))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text())
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert heading in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
