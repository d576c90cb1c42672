"""Problems that every attention kernel must get right."""

from .problem import Attention

ATTENTIONS = {
    "whole tiles": Attention((1, 2, 64, 32), (1, 2, 128, 32)),
    "past every tile": Attention((2, 3, 71, 19), (2, 3, 139, 19), (2, 3, 139, 37), mask=True),
    "causal": Attention((1, 2, 290, 8), (1, 2, 290, 8), causal=True),
    "causal with more queries": Attention((1, 2, 40, 8), (1, 2, 13, 8), causal=True, mask=True),
    "causal with more keys": Attention((2, 1, 5, 16), (2, 1, 70, 16), causal=True),
    "grouped heads": Attention((2, 6, 9, 24), (2, 2, 33, 24), scale=0.3),
    "one query against a cache": Attention((1, 12, 1, 64), (1, 1, 300, 64), mask=True),
    "wide values": Attention((1, 1, 3, 5), (1, 1, 20, 5), (1, 1, 20, 300)),
    "one of everything": Attention((1, 1, 1, 1), (1, 1, 1, 1)),
    "no keys": Attention((2, 2, 3, 4), (2, 2, 0, 4)),
    "no queries": Attention((2, 2, 0, 4), (2, 2, 3, 4)),
}
