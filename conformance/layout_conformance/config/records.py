"""Find the folder of a contract's release records, and the config of the project that keeps them."""

from collections.abc import Iterator
from pathlib import Path

from contract_fixtures.bundles.gate import recorded_contract
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.parsing import Json

from .discovery import config_in, nearest_config
from .model import Config

RELEASES = "releases"


def _within_repository(start: Path) -> Iterator[Path]:
    for folder in (start, *start.parents):
        yield folder
        if (folder / ".git").exists():
            return


def find_records(contract: Contract) -> Path:
    """The nearest that holds this contract's records, above its file or else above the working folder.

    For a first release: beside the config, or else in the working folder.
    """
    here = Path.cwd()
    starts = [contract.path.resolve().parent, here] if contract.path else [here]
    for folder in (folder for start in starts for folder in _within_repository(start)):
        if (recorded_contract(folder / RELEASES) or {}).get("name") == contract.name:
            return folder / RELEASES
    config = nearest_config(starts)
    return (config.parent if config else here) / RELEASES


def engine_released_by(config: Config) -> Json | None:
    """The newest contract of an engine whose records this config's project keeps: above it, or by its contract."""
    home = config.path.parent
    file = config.contract.path
    starts = [file.resolve().parent] if file and file.resolve().is_relative_to(home.resolve()) else []
    for start in (*starts, home):
        for folder in _within_repository(start):
            if not folder.samefile(home) and config_in(folder):  # from here up, the records are another project's
                break
            document = recorded_contract(folder / RELEASES)
            if document and "extends" in document:
                return document
    return None
