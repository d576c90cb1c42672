"""Which values of a graph may share memory. Where that is not known, they are taken to."""

from collections import Counter, defaultdict

import torch
from torch.fx import Graph, Node

from . import _calls

# Unless called in place, these never return their operands' memory.
_FRESH_NAMES = """
    abs adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d add addmm
    amax avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bmm cat clamp clone concat conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cos div elu embedding erf exp
    flip gelu glu group_norm hardsigmoid hardswish hardtanh instance_norm interpolate layer_norm
    leaky_relu linalg_vector_norm linear log log_softmax masked_fill matmul max_pool1d max_pool2d
    max_pool3d mean mish mm mul neg norm normalize pad pow prelu relu relu6 repeat rms_norm roll
    rsqrt scaled_dot_product_attention sigmoid silu sin softmax softplus sqrt stack sub sum tanh
    truediv where _to_copy
"""
# Whether these copy depends on the operand's layout.
_RESHAPING_NAMES = "contiguous flatten ravel reshape reshape_as to view view_as"
# These see strides, or fill memory with random numbers in its order.
_PRYING_NAMES = """
    as_strided as_strided_scatter data_ptr storage_offset stride sym_stride untyped_storage
    view_as_complex _unsafe_view bernoulli_ exponential_ normal_ random_ uniform_
"""
# These change the tensor itself, and with it the trace's record of what it was before.
_RETYPING_NAMES = """
    as_strided_ detach_ requires_grad_ resize_ resize_as_ set_ setattr squeeze_ swapaxes_ swapdims_
    t_ transpose_ unsqueeze_
"""
_FRESH, _RESHAPING = frozenset(_FRESH_NAMES.split()), frozenset(_RESHAPING_NAMES.split())
_PRYING, RETYPING = frozenset(_PRYING_NAMES.split()), frozenset(_RETYPING_NAMES.split())


class Aliasing:
    """A node that has `meta["operation"]` is one of ours, and has memory of its own."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = list(graph.nodes)
        self.bases: dict[Node, set[Node]] = {}
        """The node itself, and the earlier ones whose memory it may share."""
        self.written: set[Node] = set()
        self.last_use: dict[Node, int] = {}
        """The position of the last node that may read a node's memory."""
        for position, node in enumerate(self._nodes):
            shared = set[Node]().union(*(self.bases[source] for source in _sources(node)))
            self.bases[node] = shared | {node}
            if _calls.mutates(node):
                self.written |= shared
            self.last_use[node] = position
            for operand in node.all_input_nodes:
                self.last_use |= dict.fromkeys(self.bases[operand], position)

    def escapes(self, node: Node) -> bool:
        """Whether the caller may come to hold the node's memory."""
        return self.last_use[node] == len(self._nodes) - 1

    def may_be_written(self) -> set[Node]:
        """The written nodes, and those that are lent to a call that may do anything."""
        lent = (each for n in self._nodes if _calls.is_opaque(n) for each in n.all_input_nodes)
        return self.written.union(*map(self.bases.__getitem__, lent))

    def shared_by_results(self) -> set[Node]:
        """The nodes whose memory the caller may come to hold in more than one tensor."""
        results = self._nodes[-1].all_input_nodes
        holders = Counter(base for result in results for base in self.bases[result])
        return {base for base, count in holders.items() if count > 1}

    def is_transparent(self) -> bool:
        """Whether the graph cannot tell in which layout or buffer its values lie."""
        if any(_pries(node) for node in self._nodes):
            return False
        views: dict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for base in self.bases[node]:
                views[base].append(node)
        shared, movable = self.shared_by_results(), self._from_floats()
        for base, family in views.items():
            if base.op == "placeholder" or base not in movable:
                continue
            if base in shared and base in self.written and _calls.name(base) in _FRESH:
                return False
            # A write reaches the other users of the memory only if no reshape has copied it.
            if (
                base in self.written
                and any(_calls.name(view) in _RESHAPING for view in family)
                and any(sum(map(_calls.holds_tensors, view.users)) > 1 for view in family)
                and not _written_before_any_view(family)
            ):
                return False
        return True

    def _from_floats(self) -> set[Node]:
        """Only these can lie otherwise than in PyTorch. A table of indices, for one, cannot."""
        found = set[Node]()
        for node in filter(_calls.holds_tensors, self._nodes):
            value = _calls.example(node)
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            if is_float or not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found


def _written_before_any_view(family: list[Node]) -> bool:
    """As when an activation works in place on a result, which is flattened later."""
    first = next(i for i, view in enumerate(family) if _calls.name(view) in _RESHAPING)
    return not any(_calls.mutates(view) for view in family[first:])


def _sources(node: Node) -> list[Node]:
    if "operation" in node.meta or "constants" in node.meta or not _calls.holds_tensors(node):
        return []
    operands: list[Node] = node.all_input_nodes
    if _calls.mutates(node) and node.kwargs.get("out") is None and node.args:
        return [node.args[0]] if isinstance(node.args[0], Node) else operands
    return [] if _calls.name(node) in _FRESH and not _calls.mutates(node) else operands


def _pries(node: Node) -> bool:
    called = _calls.name(node)
    if called == "view":
        return any(isinstance(a, torch.dtype) for a in (*node.args, *node.kwargs.values()))
    return _calls.is_opaque(node) or called in _PRYING
