"""How well a model picks on a processor that was left out of its training.

python benchmarks/selector/left_out.py [--folds 1] [--unpooled]

For each processor in training_data/, the one that it would borrow from gets a model as `kernelpick
ship` makes it, without the first processor's timings and without a quarter of the networks. It is
scored on those networks, as the first processor timed them. Nothing is timed here.
"""

import argparse
import functools
from pathlib import Path

import public
import scoring

from kernelpick import _native
from kernelpick.selector.choosing.state import DeviceState
from kernelpick.selector.models import shipped
from kernelpick.selector.models.model import Model
from kernelpick.selector.store.records import Timings
from kernelpick.selector.training.trainer import TrainingSet, in_parallel, training_sets


def borrowed(target: Timings, others: list[Timings], pooled: bool) -> DeviceState:
    """Each operation's ranker is from the first lender that has timings of it."""
    models: list[Model] = []
    for place in _native.lending_order(target.device, [other.device for other in others]):
        lender, covered = others[place], {op for model in models for op in model.rankers}
        lacking = {problem.op for problem in target.rows} - covered
        if rows := {problem: its for problem, its in lender.rows.items() if problem.op in lacking}:
            own = Timings(lender.device, rows, lender.networks)
            sets = training_sets(own, peers=others if pooled else ())
            rankers = zip(
                (s.data.op for s in sets), in_parallel(TrainingSet.fit, sets), strict=True
            )
            models.append(Model(lender.device, dict(rankers), {}))
    return DeviceState(target.device, model=models[0], further_models=models[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, default=1, choices=range(1, scoring.FOLDS + 1))
    parser.add_argument("--unpooled", action="store_true", help="train on the lender's alone")
    parser.add_argument("--only", default="", help="a part of the left-out processor's name")
    options = parser.parse_args()
    files = sorted(Path(__file__).parents[2].glob(f"training_data/*{shipped.TIMINGS_SUFFIX}"))
    recorded = list(map(public.of_a_tune, files))
    scoring.print_heading("left out")
    for target in (each for each in recorded if options.only in each.device.name):
        tally = scoring.Tally()
        for fold in range(options.folds):
            rest = functools.partial(scoring.part, keeps=fold.__ne__)
            others = [rest(each) for each in recorded if each is not target]
            models = borrowed(target, others, not options.unpooled)
            tally.add(models, scoring.part(target, fold.__eq__))
        assert models.model
        tally.print(f"{target.device.name}, from {models.model.device.name}")


if __name__ == "__main__":
    main()
