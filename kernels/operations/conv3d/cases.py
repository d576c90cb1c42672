"""3-D convolutions that every kernel must get right."""

from .problem import Conv3d

_UNEVEN = ((4, 0), (0, 3), (1, 4))

VOLUMES = {
    "3x3x3": Conv3d((2, 11, 7, 9, 6), (19, 11, 3, 3, 3), padding=1),
    "3x3x3 unpadded, in whole vectors": Conv3d((1, 16, 6, 6, 10), (16, 16, 3, 3, 3)),
    "3x3x3 on one voxel": Conv3d((3, 5, 1, 1, 1), (4, 5, 3, 3, 3), padding=1),
    "3x3x3 padded beyond the filter": Conv3d((1, 3, 2, 3, 2), (5, 3, 3, 3, 3), 1, _UNEVEN),
    "3x3x3 in many bricks": Conv3d((1, 1, 5, 35, 119), (3, 1, 3, 3, 3), padding=1),
    "3x3x3 on many small volumes": Conv3d((29, 2, 5, 3, 4), (3, 2, 3, 3, 3), padding=1),
    "3x3x3 dilated": Conv3d((1, 4, 7, 9, 11), (6, 4, 3, 3, 3), 1, "same", (3, 1, 2)),
    "3x3x3 in groups": Conv3d((1, 18, 5, 4, 5), (10, 9, 3, 3, 3), 1, 1, groups=2),
    "3x3x3 strided": Conv3d((2, 9, 11, 6, 13), (10, 9, 3, 3, 3), 2, 1),
    "3x3x3 strided, unpadded": Conv3d((1, 3, 4, 19, 55), (2, 3, 3, 3, 3), 2),
    "3x3x3 strided, uneven": Conv3d((1, 4, 3, 4, 5), (17, 4, 3, 3, 3), 2, _UNEVEN),
    "3x3x3 strided, in groups": Conv3d((1, 4, 9, 4, 4), (6, 2, 3, 3, 3), 2, "same", groups=2),
    "3x3x3 strided, on one voxel": Conv3d((2, 8, 1, 1, 1), (8, 8, 3, 3, 3), 2, 1),
    "1x3x3": Conv3d((2, 9, 3, 7, 6), (8, 9, 1, 3, 3), padding=(0, 1, 1)),
    "3x1x1": Conv3d((1, 12, 8, 3, 4), (9, 12, 3, 1, 1), (2, 1, 1), (1, 0, 0)),
    "1x1x1": Conv3d((2, 20, 3, 4, 5), (3, 20, 1, 1, 1)),
    "1x1x1 on a long line": Conv3d((1, 2, 2, 2, 2100), (2, 2, 1, 1, 1)),
    "patches": Conv3d((1, 3, 4, 8, 12), (9, 3, 2, 4, 4), (2, 4, 4)),
    "5x5x5": Conv3d((1, 5, 5, 6, 7), (9, 5, 5, 5, 5), padding=2),
    "depthwise 3x3x3": Conv3d((2, 19, 4, 5, 6), (19, 1, 3, 3, 3), 1, 1, groups=19),
    "depthwise 5x5x5": Conv3d((1, 8, 5, 5, 9), (8, 1, 5, 5, 5), 1, 2, groups=8),
    "depthwise 2x3x3 strided": Conv3d((1, 9, 6, 7, 8), (9, 1, 2, 3, 3), 2, 1, groups=9),
    "depthwise 5x5x5 unpadded": Conv3d((2, 3, 7, 5, 6), (3, 1, 5, 5, 5), groups=3),
    "depthwise 5x5x5 dilated": Conv3d((1, 2, 6, 4, 4), (2, 1, 5, 5, 5), 1, "same", 2, 2),
    "depthwise multiplier": Conv3d((1, 2, 3, 4, 3), (6, 1, 5, 5, 5), 1, (1, 2, 3), groups=2),
}
