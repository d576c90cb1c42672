"""Transposed convolutions that every kernel must get right."""

from .problem import ConvTranspose2d

_UNEVEN = ((3, 0), (1, 4))

TRANSPOSED = {
    "4x4 stride 2": ConvTranspose2d((2, 11, 7, 6), (11, 19, 4, 4), 2, 1),
    "4x4 on one pixel": ConvTranspose2d((3, 9, 1, 1), (9, 5, 4, 4)),
    "4x4 in many bricks": ConvTranspose2d((1, 2, 41, 190), (2, 1, 4, 4), 2, 1),
    "4x4 on many small images": ConvTranspose2d((91, 2, 4, 5), (2, 3, 4, 4), 2, 1),
    "4x4 in groups": ConvTranspose2d((1, 6, 5, 4), (6, 5, 4, 4), 2, _UNEVEN, groups=2),
    "3x3 stride 2": ConvTranspose2d((1, 16, 6, 9), (16, 8, 3, 3), 2, 1, 1),
    "3x3 dilated": ConvTranspose2d((1, 4, 7, 5), (4, 6, 3, 3), 2, 0, (2, 0), dilation=(3, 5)),
    "3x3": ConvTranspose2d((2, 7, 6, 9), (7, 10, 3, 3), padding=1),
    "3x3 dilated by its stride": ConvTranspose2d((1, 3, 6, 5), (3, 4, 3, 3), 2, 1, 1, dilation=2),
    "5x5 stride 2": ConvTranspose2d((1, 5, 5, 6), (5, 9, 5, 5), 2, 2, 1),
    "2x2 stride 2": ConvTranspose2d((2, 20, 5, 7), (20, 8, 2, 2), 2),
    "2x3 with output padding": ConvTranspose2d((1, 3, 4, 3), (3, 2, 2, 3), (2, 3), 0, (1, 2)),
    "1x1 stride 3": ConvTranspose2d((1, 5, 3, 4), (5, 9, 1, 1), 3),
    "cropped to a hole": ConvTranspose2d((1, 2, 2, 2), (2, 3, 1, 1), 4, 2),
    "1-D stride 8": ConvTranspose2d((2, 12, 1, 17), (12, 5, 1, 16), (1, 8), (0, 4)),
    "1-D on a long line": ConvTranspose2d((1, 2, 1, 6100), (2, 1, 1, 4), (1, 2), (0, 1)),
    "1-D of odd length": ConvTranspose2d((1, 8, 1, 23), (8, 3, 1, 11), (1, 5), (0, 3)),
    "1-D long and dilated": ConvTranspose2d((1, 6, 2, 19), (6, 4, 1, 9), (1, 2), dilation=(1, 3)),
    "depthwise 4x4": ConvTranspose2d((2, 75, 4, 5), (75, 1, 4, 4), 2, 1, groups=75),
    "depthwise dilated": ConvTranspose2d((1, 3, 5, 4), (3, 1, 3, 5), (3, 4), _UNEVEN, 1, 3, (2, 6)),
}
