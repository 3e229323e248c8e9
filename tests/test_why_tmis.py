"""The command behind docs/why-tmis.md remakes that page's figures and tables."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def row_names(markdown):
    return re.findall(r"^\| (\S[^|]*) \|", markdown, re.MULTILINE)


def test_the_command_remakes_the_page(tmp_path):
    command = [sys.executable, "-m", "benchmarks.why_tmis", "--effort", "0", "--out", tmp_path]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    page = (ROOT / "docs" / "why-tmis.md").read_text(encoding="utf-8")
    assert {path.name for path in tmp_path.iterdir()} == set(re.findall(r"why-[\w-]+\.png", page))
    assert row_names(printed.stdout) == row_names(page)
    assert "nan" not in printed.stdout
