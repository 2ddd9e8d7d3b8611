"""Make docs/report.png, the README's picture: the HTML report of the tutorial's faulty kernel. It needs Chromium."""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).resolve().parents[1] / "docs"


def first_block(language: str) -> str:
    page = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    return str(re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[0])


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "engine.py").write_text(first_block("python"), encoding="utf-8")
        (folder / "layout-conformance.toml").write_text(first_block("toml"), encoding="utf-8")
        command = [sys.executable, "-m", "pytest", "--layout-report", "report.html"]
        subprocess.run(command, cwd=folder, capture_output=True, check=False)
        page = folder / "report.html"
        page.write_text(page.read_text(encoding="utf-8").replace(f"{folder}/", ""), encoding="utf-8")
        # Chromium's sandbox does not start as root, as in a container, and the page is the kit's own.
        options = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            "--hide-scrollbars",
        ]
        picture = ["--window-size=1000,750", f"--screenshot={DOCS / 'report.png'}"]
        subprocess.run(["chromium", *options, *picture, page.as_uri()], capture_output=True, check=True)


if __name__ == "__main__":
    main()
