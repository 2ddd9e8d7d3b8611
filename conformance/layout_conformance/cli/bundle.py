"""`layout-conformance bundle`."""

from collections.abc import Sequence
from pathlib import Path

import click

from contract_fixtures.atomic import write_file
from contract_fixtures.bundles import gate
from contract_fixtures.bundles.building import generate
from contract_fixtures.bundles.bundle import Bundle, check_target, open_bundle, open_goldens, write_bundle
from contract_fixtures.bundles.catalogue import released_formats
from contract_fixtures.bundles.exporting import DEFAULT_PACKAGE, TEMPLATES, check_export_target, export
from contract_fixtures.bundles.files import Files
from contract_fixtures.bundles.releases import release_of
from contract_fixtures.bundles.verifying import verify
from contract_fixtures.errors import first_few
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.parsing import Json
from contract_fixtures.suite.revisions import NEWEST_REVISION, check_revision

from ..config.records import find_records
from ..reports.escaping import printable
from . import VIOLATION
from ._code_check import check_code, no_code
from ._options import contract_option

_PROBLEMS_SHOWN = 20
_PATH = click.Path(path_type=Path)


def _names(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    names = [name for value in values for name in value.replace(",", " ").split()]
    if values and not names:
        raise click.BadParameter("name at least one format")
    return names


_formats_option = click.option(
    "--formats",
    multiple=True,
    metavar="A,B",
    callback=_names,
    help="Only these.  [default: what an engine's contract covers, or else every block format]",
)


_releases_option = click.option(
    "--releases",
    type=_PATH,
    help="The folder of release records.  [default: the nearest `releases` that holds this contract's]",
)


def _revision(_context: click.Context, _option: click.Parameter, value: int | None) -> int | None:
    check_revision(value or 1)
    return value


_suite_option = click.option(
    "--suite", "revision", type=click.IntRange(1), metavar="N", callback=_revision, help="An older suite revision."
)
_against_option = click.option("--against", metavar="REF", help="Also judge by the records at this git tag or commit.")


@click.group("bundle")
def command() -> None:
    """Golden bundles, and the release gate."""


@command.command("build")
@click.argument("target", type=_PATH)
@contract_option
@_formats_option
@_suite_option
@click.option("--gguf-files", is_flag=True, help="Add GGUF files for testing loaders.")
def build_command(target: Path, contract: Contract, formats: list[str], revision: int | None, gguf_files: bool) -> None:
    """Write the fixtures to a folder or a .zip."""
    check_target(target)
    _write(target, *generate(contract, formats, gguf_files=gguf_files, revision=revision or NEWEST_REVISION))


@command.command("verify")
@click.argument("path", type=_PATH)
def verify_command(path: Path) -> None:
    """Check a bundle's files, and recompute its values."""
    bundle = open_bundle(path)
    verification = verify(bundle)
    _stop_at(verification.problems, bundle)
    stored, large = len(bundle.cases), len(bundle.manifest.get("large_cases", ()))
    _say(f"ok: {bundle.contract.name} {bundle.contract.version}, {len(bundle.files)} files, {stored} cases recomputed")
    if verification.regenerated:
        _say(f"ok: their inputs, and those of {large} large cases, are what the installed contract generates")
    elif "failure" not in bundle.manifest:
        _say(f"not checked: {large} large cases and the tolerances, which only another release of the kit generates")


@command.command("diff")
@click.argument("old", type=_PATH)
@click.argument("new", type=_PATH)
def diff_command(old: Path, new: Path) -> None:
    """Say what changed, and whether NEW's version makes the bump that this requires."""
    bundles = [open_goldens(old), open_goldens(new)]
    for bundle in bundles:
        _stop_at(bundle.damage(), bundle)
    before, after = (release_of(bundle.manifest, bundle.contract) for bundle in bundles)
    _announce([gate.judge(before, after)])


def _as_released(contract: Contract, revision: int) -> tuple[Json, Files]:
    return generate(contract, released_formats(contract), revision=revision)


@command.command("check")
@contract_option
@_releases_option
@_against_option
def check_command(contract: Contract, releases: Path | None, against: str | None) -> None:
    """Fail if today's bytes differ from the release that they claim to be."""
    releases = releases or find_records(contract)
    manifest, _ = _as_released(contract, gate.revision_to_compare(contract.version, releases))
    _announce(gate.check(release_of(manifest, contract), releases, against))


@command.command("release")
@click.argument("target", type=_PATH, required=False)
@contract_option
@_releases_option
@_against_option
@_suite_option
@click.option("--config", type=_PATH, help="The config whose subjects are run.  [default: the engine's nearest]")
@click.option("--unchecked", is_flag=True, help="Do not run the subjects.")
def release_command(
    target: Path | None,
    contract: Contract,
    releases: Path | None,
    against: str | None,
    revision: int | None,
    config: Path | None,
    unchecked: bool,
) -> None:
    """Record this version, if its bump is enough and its code passes, and write its bundle to TARGET."""
    if config and unchecked:
        raise click.UsageError("--unchecked runs no subject, so --config would be ignored")
    releases = releases or find_records(contract)
    if target:
        check_target(target)
    manifest, files = _as_released(contract, revision or gate.revision_to_compare(contract.version, releases))
    today = release_of(manifest, contract)
    _announce(gate.admit(today, releases, against))
    if not gate.folder_records(releases):
        _say(f"this is a first release: there is no earlier record in {releases.absolute()}")
    _announce([no_code("--unchecked was given")] if unchecked else check_code(contract, releases, config))
    if target:
        _write(target, manifest, files)
    path = gate.record(today, releases)
    _say(f"recorded {today} in {path}; commit it" if path else f"{today} is already recorded")


@command.command("export")
@click.argument("target", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.option("--lang", type=click.Choice(list(TEMPLATES), case_sensitive=False), required=True)
@contract_option
@_formats_option
@_suite_option
@click.option("--package", help=f"The Kotlin package.  [default: {DEFAULT_PACKAGE}]")
def export_command(
    target: Path | None, lang: str, contract: Contract, formats: list[str], revision: int | None, package: str | None
) -> None:
    """Write the standard fixtures and a checker as one source file, to TARGET or standard output."""
    if package is not None and lang != "kotlin":
        raise click.UsageError("--package is only for --lang kotlin")
    if target:
        check_export_target(target)
    source = export(
        contract, lang, formats, DEFAULT_PACKAGE if package is None else package, revision or NEWEST_REVISION
    )
    if target:
        write_file(target, source.encode())
        _say(f"wrote {target}")
    else:
        click.echo(source, nl=False)


def _say(text: str) -> None:
    click.echo(printable(text))


def _write(target: Path, manifest: Json, files: Files) -> None:
    write_bundle(target, manifest, files.data)
    size, stored, large = sum(map(len, files.data.values())), len(manifest["cases"]), len(manifest["large_cases"])
    _say(f"wrote {target}: {stored} cases in {len(files.data)} files ({size / 1e6:.1f} MB), and {large} more by digest")


def _stop_at(problems: Sequence[str], bundle: Bundle) -> None:
    if problems:
        _say("\n  ".join([f"{bundle.store.root} does not verify:", *first_few(problems, _PROBLEMS_SHOWN)]))
        raise SystemExit(VIOLATION)


def _announce(rulings: Sequence[gate.Ruling]) -> None:
    for ruling in rulings:
        _say(ruling.text)
    if not all(ruling.holds for ruling in rulings):
        raise SystemExit(VIOLATION)
