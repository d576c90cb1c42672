"""Runs a share of the tests on the GPU, and goes on after one that costs its process."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest
from gpu_evidence import Evidence, Trouble, is_vendors
from gpu_watchdog import Stop, Tell

from kernelpick.kernels.cuda import BACKEND

NOT_REACHED = "not reached"
_KERNELS = {kernel.name for kernel in BACKEND.kernels()}
_BEYOND_THE_GPU = "cannot run it"  # In the one reason to skip that is no failure.


def _kernel_of(item: pytest.Item) -> str:
    """The kernel that a test is parametrized with, if any."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((value for value in values if isinstance(value, str) and value in _KERNELS), "")


class _Reporter:
    """A plugin for pytest. It tells the parent of a test before it starts, and once it is over."""

    def __init__(self, evidence: Evidence, tell: Tell) -> None:
        self._evidence, self._tell = evidence, tell
        self._trouble: Trouble | None = None
        self._outcome = "passed"
        self.lost_the_gpu = False

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        evidence, outcomes = self._evidence, {}
        for item in items:
            if evidence.tests.get(item.nodeid, NOT_REACHED) == NOT_REACHED:
                barred = _kernel_of(item) in evidence.left_out("tests")
                outcomes[item.nodeid] = "left out" if barred else NOT_REACHED
        items[:] = [item for item in items if outcomes.get(item.nodeid) == NOT_REACHED]
        self._tell(("outcomes", outcomes))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            cause = f"it could not be collected: {report.longreprtext.splitlines()[-1]}"
            self._tell(
                ("trouble", Trouble("FAILED", "", report.nodeid, cause, report.longreprtext))
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._tell(("step", (item.nodeid, _kernel_of(item))))
        self._trouble, self._outcome = None, "passed"
        result = yield
        if not BACKEND.healthy():
            self.lost_the_gpu, item.session.shouldstop = True, "the GPU faulted"
            return result
        if self._trouble:
            self._tell(("trouble", self._trouble))
        self._tell(("outcomes", {item.nodeid: self._outcome}))
        self._tell(("step", None))
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and not self._trouble:
            kernel, error = _kernel_of(item), call.excinfo.value
            words = " ".join(str(error).split())[:200]
            if report.skipped:
                self._outcome, cause, mild = (
                    "skipped",
                    f"skipped: {words}",
                    _BEYOND_THE_GPU in words,
                )
            else:
                self._outcome, cause = "failed", f"{type(error).__name__}: {words}"
                mild = is_vendors(kernel) and isinstance(error, AssertionError)
            severity = "warning" if mild else "FAILED"
            self._trouble = Trouble(severity, kernel, item.nodeid, cause, report.longreprtext)
        return report

    def last_words(self) -> str:
        return f"{self._trouble.cause}\n{self._trouble.detail}" if self._trouble else ""


class Tests:
    """`arguments` are pytest's."""

    __test__ = False

    def __init__(self, evidence: Evidence, arguments: Sequence[str]) -> None:
        self._evidence, self._arguments = evidence, arguments
        self._step: tuple[str, str] | None = None

    def run(self, tell: Tell) -> None:
        reporter = _Reporter(self._evidence, tell)
        options = ["-q", "--tb=short", "--continue-on-collection-errors"]
        status = pytest.main([*self._arguments, *options], [reporter])
        if reporter.lost_the_gpu:
            cause, _, detail = reporter.last_words().partition("\n")
            tell(Stop(f"the GPU faulted: {cause}".removesuffix(": "), detail))
        elif status not in (
            pytest.ExitCode.OK,
            pytest.ExitCode.TESTS_FAILED,
            5,
        ):  # 5: none is left.
            tell(Stop(f"pytest ended with status {int(status)}"))

    def hear(self, message: tuple[str, Any]) -> None:
        kind, content = message
        if kind == "step":
            self._step = content
        elif kind == "trouble":
            self._evidence.add_trouble(content)
        else:
            self._evidence.add_tests(content)

    def stopped(self, stop: Stop) -> bool:
        """A process that stops outside any test would stop there again."""
        step, self._step = self._step, None
        test, kernel = step or ("the tests", "")
        self._evidence.add_trouble(Trouble("FAILED", kernel, test, *stop, "tests"))
        if step:
            self._evidence.add_tests({test: "failed"})
        return bool(step)
