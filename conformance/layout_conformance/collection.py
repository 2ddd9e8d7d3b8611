"""An active run inside pytest: the suite's cases as items, and the reports at the end."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from contract_fixtures import ContractError
from contract_fixtures.atomic import write_file

from . import last_run
from .config.load import load_config
from .config.model import Options, to_stderr
from .errors import ConfigError
from .reports.escaping import printable
from .reports.markdown import render_markdown
from .reports.records import BAD_OUTCOMES, OUTCOMES_WORST_FIRST, Record, case_record, run_report
from .reports.summary import summary_lines
from .reports.text import failure_text, headline, representatives
from .running.runner import Suite
from .running.trial.case import Case, Verdict


def _show_progress(config: pytest.Config, line: str) -> None:
    capture = config.pluginmanager.get_plugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        to_stderr(f"\n{printable(line)}")


def _options(config: pytest.Config) -> Options:
    """An option that could have no effect is refused."""
    option, here = config.option, config.invocation_params.dir
    for name in ("repro", "bundle", "gguf"):
        if getattr(option, f"layout_{name}") == "":  # as from a variable that is not set
            raise ConfigError(f"--layout-{name}: the path is empty")
    if option.layout_gguf_all and not option.layout_gguf:
        raise ConfigError("--layout-gguf-all needs --layout-gguf MODEL")
    if option.layout_fuzz_seed is not None and option.layout_fuzz is None:
        raise ConfigError("--layout-fuzz-seed needs --layout-fuzz N")
    if (option.layout_fuzz or 0) < 0:
        raise ConfigError("--layout-fuzz takes the number of examples to try, which cannot be negative")
    return Options(
        option.layout_level,
        option.layout_bundle and here / option.layout_bundle,
        option.layout_fuzz or 0,
        option.layout_fuzz_seed or 0,
        option.layout_gguf and here / option.layout_gguf,
        option.layout_gguf_all,
        shared=Path(option.basetemp).parent if hasattr(config, "workerinput") and option.basetemp else None,
        progress=partial(_show_progress, config),
    )


class Conformance:
    def __init__(self, config: pytest.Config, path: Path) -> None:
        option, here = config.option, config.invocation_params.dir
        self.config, self.path = config, path
        self.report_paths: list[Path] = [here / name for name in option.layout_report or ()]
        self.repro: Path | None = option.layout_repro and here / option.layout_repro
        if self.repro and not next(each for each in (self.repro, *self.repro.parents) if each.exists()).is_dir():
            raise ConfigError(f"--layout-repro: {self.repro} must be a folder")
        options = _options(config)
        self.suite = Suite(load_config(path, bundle=options.bundle), options)
        config.add_cleanup(self.suite.close)
        # --lf joins an id to rootdir and compares paths, so an id that began with ".." would never match.
        self.node_id = (path.relative_to(config.rootpath) if path.is_relative_to(config.rootpath) else path).as_posix()
        self.cases = {f"{self.node_id}::{case.id}": case for case in self.suite.cases}
        self.records: dict[str, Record] = {}
        self.report: Record | None = None
        self.collected = False
        self.selected = set(self.cases)  # until pytest has chosen

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """No ignore glob may hide the config."""
        return False if self.path.is_relative_to(collection_path) else None

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.File | None:
        if file_path != self.path:
            return None
        self.collected = True
        return ConfigFile.from_parent(parent, path=file_path, nodeid=self.node_id, run=self)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self.collected and not session.testsfailed:
            raise pytest.UsageError(f"{self.path}: pytest collected none of its cases; name the file as an argument")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, None]:
        outcome = yield
        if self.collected and outcome.excinfo is None:
            self.selected = {item.nodeid for item in session.items}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        """Under xdist only the workers collect."""
        self.selected = set(ids)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if isinstance(item, CaseItem) and call.when == "call":
            report.layout_record = item.record  # xdist sends a report's attributes to the controller
            if item.record and (crash := getattr(report.longrepr, "reprcrash", None)) and report.failed:
                # In CI, pytest's summary repeats all of this message.
                crash.message = printable(headline(item.record)).partition("\n")[0]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        case = self.cases.get(report.nodeid)
        if case is None or (report.when != "call" and report.passed):
            return
        # There is no record when the case never finished: a worker died, a fixture failed or a marker skipped it.
        record = getattr(report, "layout_record", None)
        outcome = "skipped" if report.skipped else "error"
        if record and record["outcome"] == "passed" and report.failed:  # by a strict xfail marker
            record = None
        if record and record["outcome"] in BAD_OUTCOMES and hasattr(report, "wasxfail"):
            record |= {"outcome": "xfailed", "reason": report.wasxfail.removeprefix("reason: ") or "marked xfail"}
        record = record or case_record(case, Verdict(outcome, report.longreprtext[-2000:]))
        # Under xdist's `--dist each`, every worker runs the case.
        earlier = self.records.get(report.nodeid, record)
        self.records[report.nodeid] = min(record, earlier, key=lambda each: OUTCOMES_WORST_FIRST.index(each["outcome"]))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self.config, "workerinput") or self.config.option.collectonly:
            return
        stopped = session.exitstatus == pytest.ExitCode.INTERRUPTED or session.shouldstop or session.shouldfail
        waiting = self.selected - self.records.keys() if stopped else set()
        interrupted = {case.id for node_id, case in self.cases.items() if node_id in waiting}
        self.report = run_report(self.suite, self.records.values(), interrupted=interrupted)
        if any(record["outcome"] in BAD_OUTCOMES for record in self.records.values()):
            last_run.remember(self.config, self.path, self.node_id)
        self._write_reports(self.report)
        # Another plugin may have excused a case in pytest's eyes. The report decides.
        has_errors = self.report["errors"] or any(record["outcome"] == "error" for record in self.report["cases"])
        if (self.report["outcome"] == "violation" or has_errors) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _write_reports(self, report: Record) -> None:
        """If one cannot be written, the others are written again to say so."""
        written = []
        for path in self.report_paths:
            try:
                _write_report(report, path)
                written.append(path)
            except (OSError, ContractError) as error:
                report["errors"].append(f"cannot write the report {path}: {error}")
                if report["outcome"] == "holds":
                    report["outcome"] = "incomplete"
        if written != self.report_paths:
            for path in written:
                with suppress(OSError):
                    _write_report(report, path)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Iterator[None]:
        """One fault fails many cases. Print it once, and let pytest count them all."""
        failed = terminalreporter.stats.get("failed", [])
        cases = self.report["cases"] if self.report else ()
        shown = {record["id"] for record in representatives(cases, (*BAD_OUTCOMES, "skipped"))}
        everything = failed[:]
        is_short = self.config.option.verbose < 2
        if self.report and is_short:
            failed[:] = [
                each for each in failed if each.nodeid not in self.cases or self.cases[each.nodeid].id in shown
            ]
        yield
        hidden, failed[:] = len(everything) - len(failed), everything
        if self.report:
            terminalreporter.section("layout conformance")
            for line in summary_lines(self.report, self.config.get_terminal_writer().fullwidth, is_short):
                terminalreporter.line(printable(line), red=line.startswith("error:"), yellow=line.startswith("not "))
            if hidden:
                terminalreporter.line(f"failures not shown, as they repeat those above: {hidden} (see -vv or a report)")


def _write_report(report: Record, path: Path) -> None:
    write_file(path, _render(report, path).encode(errors="backslashreplace"))


def _render(report: Record, path: Path) -> str:
    if path.suffix.lower() == ".json":
        return json.dumps(report, indent=1) + "\n"
    if path.suffix.lower() == ".md":
        return render_markdown(report)
    from .reports.html import render_html

    return render_html(report)


class ConfigFile(pytest.File):
    def __init__(self, *, run: Conformance, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.run = run

    def collect(self) -> Iterator[pytest.Item]:
        return (CaseItem.from_parent(self, name=case.id, case=case, run=self.run) for case in self.run.suite.cases)


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, run: Conformance, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case, self.run = case, run
        self.record: Record | None = None

    def runtest(self) -> None:
        verdict = self.run.suite.run(self.case)
        self.record = case_record(self.case, verdict)
        if self.run.repro:
            self._reproduce(self.run.repro, verdict, self.record)
        if verdict.outcome == "xfailed":
            pytest.xfail(printable(verdict.reason))
        if verdict.outcome == "skipped" and not self.run.suite.config.strict:
            pytest.skip(printable(verdict.message))
        if verdict.outcome != "passed":
            pytest.fail(failure_text(self.record), pytrace=False)

    def _reproduce(self, folder: Path, verdict: Verdict, record: Record) -> None:
        from .reports.reproduction import write_reproduction

        suite = self.run.suite
        try:
            if saved := write_reproduction(folder, self.case, verdict, suite.config.contract, suite.revision):
                record["reproduction"] = str(saved)
        except (ContractError, OSError) as error:  # the verdict must still be reported
            record["reproduction"] = f"nothing: {error}"

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        """pytest would read and format the source of every frame above a known failure, and never show it."""
        return super().repr_failure(excinfo, "value" if excinfo.errisinstance(pytest.xfail.Exception) else style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
