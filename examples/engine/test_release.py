"""The release gate: the contract's bytes are those recorded for its version."""

import subprocess
import sys
from pathlib import Path

import tinyengine


def test_the_contract_is_the_release_that_it_claims_to_be():
    check = [sys.executable, "-m", "layout_conformance", "bundle", "check", "--contract", tinyengine.CONTRACT]
    done = subprocess.run(check, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
