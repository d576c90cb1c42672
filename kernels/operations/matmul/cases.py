"""Products that every kernel must get right."""

from .problem import Matmul

PRODUCTS = {
    "one by one": Matmul(1, 1, 1),
    "dot product": Matmul(1, 1, 3000),
    "row by matrix": Matmul(1, 203, 131),
    "row by transposed matrix": Matmul(1, 203, 131, trans_b=True),
    "matrix by column": Matmul(203, 1, 131),
    "outer product": Matmul(37, 70, 1),
    "skinny": Matmul(13, 300, 150, trans_b=True),
    "few rows by a wide matrix": Matmul(5, 701, 43, 2, trans_a=True),
    "few rows, fewer terms": Matmul(3, 420, 3),
    "tiny batch": Matmul(2, 2, 2, 131),
    "rows of half a vector": Matmul(9, 2, 2, 21, trans_a=True),
    "a matrix to a vector": Matmul(4, 3, 4, 50, trans_b=True),
    "odd tiny batch": Matmul(3, 5, 7, 67),
    "small batch": Matmul(16, 16, 16, 9),
    "odd small batch": Matmul(17, 31, 23, 5, trans_a=True, trans_b=True),
    "whole tiles": Matmul(192, 128, 64),
    "past every tile": Matmul(131, 259, 67, 2),
    "transposed a": Matmul(70, 45, 83, 2, trans_a=True),
    "deep": Matmul(20, 24, 2500),
    "constant": Matmul(29, 150, 90, constant_b=True),
    "constant transposed batch": Matmul(7, 70, 600, 3, trans_b=True, constant_b=True),
    "no terms": Matmul(1, 7, 0, 10),
    "no rows": Matmul(0, 4, 3),
}
