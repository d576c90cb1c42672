"""Which families of kernels are fastest where: over shape, and by kind of layer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

from ...kernels import registry
from ...kernels.operations import OPERATIONS
from ..models.model import Model
from ..training.dataset import Array, Dataset
from ..workloads.summary import label
from . import charts
from .charts import Axis
from .markup import Html, section, table

_COLOURS = 12  # As many as the style sheet has. Families beyond them share the class below.
_OTHERS = "others"
_MOST_DOTS = 2500
_MOST_NAMED = 3


def columns(data: Dataset) -> Array:
    """For each problem, the column of the fastest kernel that is allowed."""
    return np.asarray(np.nan_to_num(data.scores * data.allowed).argmax(1))


def sections(model: Model, datasets: Sequence[Dataset]) -> list[str]:
    """A family has one colour in all of them."""
    wins = Counter(family for data in datasets for family in _families(data))
    colours = {family: f"c{i}" for i, (family, _) in enumerate(wins.most_common(_COLOURS))}
    return [*(_over_shape(data, colours) for data in datasets), _by_kind(model, datasets, colours)]


def _families(data: Dataset) -> list[str]:
    """Of each problem's winner. An imported kernel is a family by itself."""
    names = [data.kernels[column] for column in columns(data)]
    return names if data.device.imported else [registry.kernel(name).family for name in names]


def _shares(families: Sequence[str], colours: Mapping[str, str]) -> list[tuple[str, str, float]]:
    """Each family's name, colour and share of the wins, the largest first."""
    wins = Counter((f, colours[f]) if f in colours else (_OTHERS, _OTHERS) for f in families)
    return [(name, colour, count / len(families)) for (name, colour), count in wins.most_common()]


def _keys(shares: Iterable[tuple[str, str, float]]) -> str:
    def key(name: str, colour: str, share: float) -> str:
        words = f"{name} {share:.0%}" if share >= 0.01 else f"{name} <1%"
        return f'<span class="key {colour}">{escape(words)}</span>'

    return " ".join(key(*entry) for entry in shares)


def _over_shape(data: Dataset, colours: Mapping[str, str]) -> str:
    families, fastest = _families(data), columns(data)
    operation = OPERATIONS[data.op]
    across, up = np.array([operation.position(problem) for problem in data.problems], float).T
    dots = [
        (
            across[row],
            up[row],
            colours.get(families[row], _OTHERS),
            f"{label(data.problems[row])}: {data.kernels[fastest[row]]}",
        )
        for row in np.random.default_rng(0).permutation(len(data))[:_MOST_DOTS]
    ]
    x, y = (Axis.powers(*axis) for axis in zip(operation.axes, (across, up), strict=True))
    legend = f'<div class="legend">{_keys(_shares(families, colours))}</div>'
    note = f"The fastest kernel on {len(dots):,} problems. Point at one to name it."
    return section(f"Winners over shape: {data.op}", note, charts.points(x, y, dots) + legend)


def _by_kind(model: Model, datasets: Sequence[Dataset], colours: Mapping[str, str]) -> str:
    rows = []
    for data in datasets:
        families, kinds = _families(data), defaultdict(list)
        for row, problem in enumerate(data.problems):
            kinds[OPERATIONS[data.op].kind(problem)].append(row)
        for kind, members in sorted(kinds.items(), key=lambda item: -len(item[1])):
            shares = _shares([families[row] for row in members], colours)
            bar = "".join(
                f'<i class="{colour}" style="flex:{100 * share:.1f}" title="{escape(name)}"></i>'
                for name, colour, share in shares
            )
            scores = [s for s in map(model.held_out.get, data.digests[members]) if s is not None]
            rows.append(
                (
                    f"{data.op}: {kind}",
                    f"{len(members):,}",
                    Html(f'<div class="shares">{bar}</div>'),
                    Html(f"<div>{_keys(shares[:_MOST_NAMED])}</div>"),
                    f"{np.mean(scores):.1%}" if scores else "-",
                )
            )
    header = ("kind of layer", "problems", "share of wins", "fastest", "mean score")
    note = "How often each family of kernels was fastest, and the model's score when held out."
    return section("Winners by kind of layer", note, table(header, rows, "records kinds"), "wide")
