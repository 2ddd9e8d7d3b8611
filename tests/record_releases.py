"""Delete and re-record the current versions' release records. Only for a version that has never been published."""

import subprocess
import sys
from pathlib import Path

from contract_fixtures import load_contract

ROOT = Path(__file__).parents[1]
CONTRACTS = {
    ROOT / "releases": None,
    ROOT / "examples/engine/releases": ROOT / "examples/engine/tinyengine/contract.json",
}

if __name__ == "__main__":
    for folder, path in CONTRACTS.items():
        (folder / f"{load_contract(path).version}.json").unlink(missing_ok=True)
        release = [sys.executable, "-m", "layout_conformance", "bundle", "release", "--releases", folder]
        subprocess.run([*release, *(["--contract", path] if path else [])], check=True)
