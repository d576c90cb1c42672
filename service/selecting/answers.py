"""Answers selects. A question that was put before, in the same bytes, is not even parsed."""

import asyncio
import operator
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from ...kernels.constraints import DEFAULT, Constraints
from ...kernels.errors import KernelpickError
from ...kernels.operations import problem_from_dict
from .. import metrics
from ..http.messages import BatchRequest, SelectOptions, SelectRequest, decode
from ..http.refusals import check_limit
from ..settings import Settings
from .demand import Answer, Tally
from .device_selectors import DeviceSelectors

CAPACITY = 16384
_LONGEST_KEY = 1024
_TURN_S = 0.0005  # For which a batch may hold the event loop.
_OPTIONS = operator.attrgetter(*SelectOptions.__struct_fields__)
_encode = msgspec.json.Encoder().encode


class Answers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: dict[bytes, Answer] = {}
        self.selectors = DeviceSelectors(settings, changed=self._forget)
        self.tally = Tally()

    def _forget(self) -> None:
        """Called from another thread. An answer in the making goes into the old dict."""
        self._known = {}
        metrics.reloads.inc()

    def one(self, body: bytes) -> bytes:
        known, key = self._known, b"1" + body
        if (answer := known.get(key)) is None:
            request = decode(body, SelectRequest)
            answer = self._answerer(request, request.explain)(request.problem)
            if request.explain:
                return answer.body  # Looking at a problem is not a demand for it.
            _remember(known, key, answer)
        self.tally.add((answer,))
        metrics.choices(answer.source).inc()
        return answer.body

    async def many(self, body: bytes) -> bytes:
        request, known = decode(body, BatchRequest), self._known
        what = "cannot select for {} problems at once"
        check_limit(self._settings, "max_batch", len(request.problems), what, 413, "problems")
        options = _encode(_OPTIONS(request))
        keys = [options + problem for problem in request.problems]
        answers: list[Any] = list(map(known.get, keys))
        if None in answers:
            await self._complete(request, known, keys, answers)
        self.tally.add(answers)
        for source, count in Counter([answer.source for answer in answers]).items():
            metrics.choices(source).inc(count)
        return b'{"choices":[%b]}' % b",".join([answer.body for answer in answers])

    async def _complete(
        self,
        request: BatchRequest,
        known: dict[bytes, Answer],
        keys: list[bytes],
        answers: list[Any],
    ) -> None:
        answer, since = self._answerer(request), time.perf_counter()
        for index, key in enumerate(keys):
            if found := answers[index] or known.get(key):
                answers[index] = found
                continue
            try:
                answers[index] = answer(request.problems[index])
            except KernelpickError as error:
                place, field = f"problems[{index}]", getattr(error, "field", "")
                error.args = (f"{place}: {error}",)
                vars(error)["field"] = f"{place}.{field}" if field else place
                raise
            _remember(known, key, answers[index])
            if time.perf_counter() - since > _TURN_S:
                await asyncio.sleep(0)
                since = time.perf_counter()

    def _answerer(self, question: SelectOptions, explain: bool = False) -> Callable[[Any], Answer]:
        """From a problem's JSON to its answer, with all that a batch shares worked out once."""
        device, selector = self.selectors.find(question.device)
        limits = question.max_workspace, question.max_error, question.exact
        constraints = DEFAULT if limits == (None, None, False) else Constraints(*limits)
        choose = selector.asking(device, constraints, question.one_shot, question.vendor, explain)
        most = None if explain else question.max_alternatives

        def answer(text: msgspec.Raw) -> Answer:
            problem = problem_from_dict(decode(text, Any, "a problem"))  # type: ignore[arg-type]
            choice = choose(problem)
            return Answer(device.name, problem, choice.source, _encode(choice.to_dict(most)))

        return answer


def _remember(known: dict[bytes, Answer], key: bytes, answer: Answer) -> None:
    if len(known) >= CAPACITY:
        known.clear()
    if len(key) <= _LONGEST_KEY:
        known[key] = answer
