"""A pytest plugin that adds each test's outcome to the result file as soon as it is known."""

from __future__ import annotations

from pathlib import Path

import pytest

from compat.gpu import journal

_REASON_LENGTH = 2000


class _Reporter:
    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        journal.append(self._path, "collected", tests=[item.nodeid for item in session.items])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._note(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        reason = report.longreprtext[-_REASON_LENGTH:]
        journal.append(self._path, "test", name=report.nodeid, outcome=report.outcome, reason=reason)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, required=True, help="the result file")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Reporter(config.getoption("--journal")))
