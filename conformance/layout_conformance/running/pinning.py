"""Take the probes' inputs from a vendored bundle, so that an upgrade cannot change what a subject is held to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.bundles.building import digest_of_inputs, generated_digests
from contract_fixtures.bundles.bundle import Bundle, case_inputs, open_goldens
from contract_fixtures.bundles.catalogue import catalogue, tolerances
from contract_fixtures.bundles.changes import Bump, definition_changes, tighter_tolerances
from contract_fixtures.bundles.releases import formats_of
from contract_fixtures.bundles.verifying import case_problems
from contract_fixtures.errors import first_few
from contract_fixtures.spec.contract import Contract
from contract_fixtures.suite.calls import Call, call_for, make_call
from contract_fixtures.suite.probes import Probe
from contract_fixtures.suite.revisions import check_revision

_PROBLEMS_SHOWN = 5


def pin_bundle(path: Path, contract: Contract) -> "Pin":
    """Raises ContractError if the bundle is damaged, or if the contract in use breaks the bundle's."""
    bundle = open_goldens(path)
    try:
        check_revision(bundle.revision)
    except ContractError as error:
        raise ContractError(f"{path}: {error}") from None
    _refuse(f"{path}: the pinned bundle is damaged; vendor it again", bundle.damage() + bundle.mislabelling())
    pinned, current = _counterparts(bundle.contract, contract, path)
    ids = [*bundle.cases, *bundle.manifest["large_cases"]]
    # A built-in format whose name the engine has taken for its own is not the one that its subjects mean.
    taken = set() if current is contract else contract.own_names("formats") | contract.own_names("families")
    formats = [name for name in formats_of(ids) if pinned.knows(name) and name not in taken]
    broken = [change.text for change in definition_changes(pinned, current, formats) if change.bump is Bump.MAJOR]
    tighter = tighter_tolerances(bundle.manifest["tolerances"], tolerances(bundle.revision))
    heading = (
        f"{path} pins {pinned.name} {pinned.version}, and the {current.version} in use breaks it. Install a release "
        "that keeps it, or adapt your code and vendor the new bundle"
    )
    _refuse(heading, broken + [f"the tolerance is tighter for {name}" for name in tighter])
    # The installed plan chooses the cases. If it has lost any of the bundle's, the run would shrink unseen.
    planned = {
        probe.id: probe
        for name in formats
        for probe in catalogue(bundle.contract, bundle.contract.format(name), bundle.revision)
    }
    lost = [name for name in ids if name not in planned and name.partition("/")[0] in formats]
    _refuse(heading, [f"the case {name} would not be run" for name in lost])
    return Pin(bundle, formats, [probe for name, probe in planned.items() if name in bundle.cases])


def _counterparts(pinned: Contract, current: Contract, path: Path) -> tuple[Contract, Contract]:
    """The two versions of one contract. If only one side is an engine's, that is the built-in contract."""
    if pinned.base and current.base:
        if pinned.name != current.name:
            raise ContractError(f"{path}: this is a bundle of {pinned.name}, but the config names {current.name}")
        return pinned, current
    return pinned.base or pinned, current.base or current


def _refuse(heading: str, problems: Sequence[str]) -> None:
    if problems:
        raise ContractError("\n  ".join([f"{heading}:", *first_few(problems, _PROBLEMS_SHOWN)]))


@dataclass(frozen=True, eq=False)
class Pin:
    """A sound bundle, as the maker of a run's inputs."""

    bundle: Bundle
    formats: list[str]
    stored: list[Probe]
    sound: set[str] = field(default_factory=set)  # formats and case ids that have been checked

    def inputs(self, probe: Probe, contract: Contract) -> Call:
        root = self.bundle.store.root
        if probe.format not in self.formats:
            raise ContractError(f"{root} holds no {probe.format}; vendor a bundle that was built with it")
        if probe.id in self.bundle.cases:
            return self._stored(probe, contract)
        call = make_call(probe, contract)
        if digest := self.bundle.manifest["large_cases"].get(probe.id):
            if digest_of_inputs(call) != digest:
                raise ContractError(f"{root}: the installed contract does not generate the pinned {probe.id}")
        elif probe.format not in self.sound:  # a shape fitted to the subject's limits, or from a higher level
            witnesses = [each for each in self.stored if each.format == probe.format]
            for name, digest in generated_digests(witnesses, contract).items():
                if digest != case_inputs(self.bundle.cases[name], self.bundle.files):
                    raise ContractError(
                        f"{root} lacks {probe.id}, and the installed contract cannot stand in: its {name} differs"
                    )
            self.sound.add(probe.format)
        return call

    def _stored(self, probe: Probe, contract: Contract) -> Call:
        case = self.bundle.cases[probe.id]
        held = self.bundle.inputs(case)
        if probe.id not in self.sound:  # verdicts use the installed codec, so it must give the bundle's values
            heading = f"{self.bundle.store.root}: the installed codec disagrees with {probe.id}"
            _refuse(heading, list(case_problems(self.bundle, case, held)))
            self.sound.add(probe.id)
        weight = PackedWeight(probe.format, held.weight.layout, probe.shape, held.weight.data, contract=contract)
        planned = call_for(probe, weight)
        if (held.x is None) != (planned.x is None):
            raise ContractError(f"{self.bundle.store.root}: the activations of {probe.id} do not match its id")
        return replace(planned, arrays=held.arrays, batches=held.batches)
