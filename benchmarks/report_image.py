"""Remake docs/images/report.png, the top of a report. It needs Chromium on PATH.

python benchmarks/report_image.py
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import offline_eval as oe

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        raise SystemExit("This needs Chromium on PATH.")
    data = oe.load_dataset(ROOT / "datasets" / "frozenlake.h5")
    policies = {
        name: oe.load_policy(ROOT / "datasets" / f"frozenlake-{name}.npy")
        for name in ("greedy", "careful", "explorer")
    }
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "report.html"
        oe.write_report(data, policies, page)
        flags = ["--headless", "--disable-gpu", "--disable-background-networking"]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        flags += ["--hide-scrollbars", "--window-size=830,830", f"--user-data-dir={folder}/profile"]
        flags += [f"--screenshot={ROOT / 'docs' / 'images' / 'report.png'}"]
        subprocess.run([chromium, *flags, page.as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    main()
