"""The convolutions and products of well-known networks, at any batch size and resolution."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ..kernels.operations import Attention, Conv2d, Conv3d, ConvTranspose2d, Matmul
from ..kernels.problems import PairLike, Problem


class Trace:
    """Follows a feature map through a network, and lists the layers that it meets."""

    def __init__(self, batch: int, size: int) -> None:
        self.batch, self.c, self.size = batch, 3, size
        self.layers: list[Problem] = []

    def branch(self) -> "Trace":
        """A copy whose layers are listed here too."""
        other = Trace(self.batch, self.size)
        other.c, other.layers = self.c, self.layers
        return other

    def conv(
        self,
        k: int,
        taps: int | tuple[int, int] = 1,
        stride: int = 1,
        padding: PairLike | None = None,
        dilation: int = 1,
        groups: int = 1,
    ) -> "Trace":
        r, s = (taps, taps) if isinstance(taps, int) else taps
        if padding is None:
            padding = (r // 2 * dilation, s // 2 * dilation)
        shapes = (self.batch, self.c, self.size, self.size), (k, self.c // groups, r, s)
        layer = Conv2d(*shapes, stride, padding, dilation, groups, layout="nhwc")
        self.layers.append(layer)
        self.c, self.size = k, layer.output[2]
        return self

    def depthwise(self, taps: int, stride: int = 1) -> "Trace":
        return self.conv(self.c, taps, stride, groups=self.c)

    def pool(self, taps: int = 2, padding: int = 0) -> "Trace":
        self.size = (self.size + 2 * padding - taps) // 2 + 1
        return self

    def up(self, channels: int) -> "Trace":
        self.c, self.size = channels, 2 * self.size
        return self

    def transposed(self, k: int, taps: int, stride: int = 2, groups: int = 1) -> "Trace":
        """Multiplies the size by the stride."""
        shapes = (self.batch, self.c, self.size, self.size), (self.c, k // groups, taps, taps)
        crop, extra = (taps - stride + 1) // 2, (taps - stride) % 2
        self.layers.append(ConvTranspose2d(*shapes, stride, crop, extra, groups, layout="nhwc"))
        self.c, self.size = k, stride * self.size
        return self

    def linear(self, outputs: int, tokens: int = 1, inputs: int | None = None) -> "Trace":
        rows = self.batch * tokens
        self.layers.append(Matmul(rows, outputs, inputs or self.c, trans_b=True, constant_b=True))
        self.c = outputs
        return self

    def attention(self, heads: int, width: int, queries: int, keys: int) -> None:
        batch = self.batch * heads
        self.layers.append(Matmul(queries, keys, width, batch, trans_b=True))
        self.layers.append(Matmul(queries, width, keys, batch))
        query, key = ((self.batch, heads, tokens, width) for tokens in (queries, keys))
        self.layers.append(Attention(query, key, layout="blhd" if queries > 1 else "bhld"))


class Volumes:
    """Follows a volume through a network, and lists its layers in the trace."""

    def __init__(self, trace: Trace, channels: int, depth: int) -> None:
        self.trace, self.c, self.extents = trace, channels, (depth, trace.size, trace.size)

    def conv(
        self, k: int, taps: tuple[int, ...] = (3, 3, 3), stride: PairLike = 1, groups: int = 1
    ) -> "Volumes":
        shapes = (self.trace.batch, self.c, *self.extents), (k, self.c // groups, *taps)
        padding = [(size - 1) // 2 for size in taps]
        layer = Conv3d(*shapes, stride, padding, groups=groups, layout="ndhwc")
        self.trace.layers.append(layer)
        self.c, self.extents = k, (layer.output[2], layer.output[3], layer.output[4])
        return self

    def scale(self, factor: float, channels: int) -> "Volumes":
        """Pooling or upsampling, and any concatenation."""
        depth, height, width = (int(factor * size) for size in self.extents)
        self.c, self.extents = channels, (depth, height, width)
        return self


def alexnet(t: Trace) -> None:
    t.conv(96, 11, 4, 2).pool(3).conv(256, 5, groups=2).pool(3).conv(384, 3)
    t.conv(384, 3, groups=2).conv(256, 3, groups=2).linear(4096, inputs=9216).linear(1000)


def vgg(t: Trace, depths: Sequence[int]) -> None:
    for k, depth in zip((64, 128, 256, 512, 512), depths, strict=True):
        for _ in range(depth):
            t.conv(k, 3)
        t.pool()
    t.linear(4096, inputs=4096)


def resnet(t: Trace, inner: int = 0, groups: int = 1, dilations: Sequence[int] = (1,) * 4) -> None:
    """Two blocks of each stage. `inner` is the first bottleneck's width, or 0 for basic blocks."""
    t.conv(64, 7, 2).pool(3, 1)
    for stage, dilation in enumerate(dilations):
        k, stride = (256 if inner else 64) << stage, 2 if stage and dilation == 1 else 1
        if t.c != k:
            t.branch().conv(k, 1, stride)
        for step in (stride, 1):
            if inner:
                t.conv(inner << stage).conv(inner << stage, 3, step, None, dilation, groups).conv(k)
            else:
                t.conv(k, 3, step).conv(k, 3)
    t.branch().linear(1000)


def deeplab_v3(t: Trace) -> None:
    resnet(t, 64, dilations=(1, 1, 2, 4))
    for rate in (12, 24):
        t.branch().conv(256, 3, dilation=rate)
    t.conv(256).conv(256, 3).conv(21)


def unet(t: Trace, padding: int = 1) -> None:
    for k in (64, 128, 256, 512):
        t.conv(k, 3, 1, padding).conv(k, 3, 1, padding).pool()
    t.conv(1024, 3, 1, padding).conv(1024, 3, 1, padding)
    for k in (512, 256, 128, 64):
        t.up(2 * k).conv(k, 3, 1, padding).conv(k, 3, 1, padding)
    t.conv(2)


def densenet121(t: Trace) -> None:
    t.conv(64, 7, 2).pool(3, 1)
    for depth in (6, 12, 24, 16):
        for index in range(depth):
            if index % 5 == 0:
                t.branch().conv(128).conv(32, 3)
            t.c += 32
        if depth != 16:
            t.conv(t.c // 2).pool()


def squeezenet(t: Trace) -> None:
    t.conv(64, 3, 2, 0)
    for index, squeezed in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        if index in (0, 2, 4):
            t.pool(3)
        t.conv(squeezed).branch().conv(4 * squeezed)
        t.conv(4 * squeezed, 3).c *= 2
    t.conv(1000)


def googlenet(t: Trace) -> None:
    t.conv(64, 7, 2).pool(3, 1).conv(64).conv(192, 3)
    for stage in (
        [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
        [(192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64), (256, 160, 320, 32, 128, 128)],
        [(384, 192, 384, 48, 128, 128)],
    ):
        t.pool(3, 1)
        for one, reduce3, three, reduce5, five, pooled in stage:
            t.branch().conv(one)
            t.branch().conv(reduce3).conv(three, 3)
            t.branch().conv(reduce5).conv(five, 5)
            t.c = one + three + five + pooled


def inception_v3(t: Trace) -> None:
    t.conv(32, 3, 2, 0).conv(32, 3, 1, 0).conv(64, 3).pool(3).conv(80).conv(192, 3, 1, 0).pool(3)
    t.c = 288
    t.branch().conv(48).conv(64, 5)
    t.branch().conv(64).conv(96, 3).conv(96, 3).conv(96, 3, 2, 0)
    t.conv(384, 3, 2, 0).c = 768
    for width in (128, 160, 192):
        t.branch().conv(width).conv(width, (1, 7)).conv(192, (7, 1))
    t.conv(192).conv(320, 3, 2, 0).c = 1280
    t.conv(448).conv(384, 3).conv(384, (1, 3)).conv(384, (3, 1))


def xception(t: Trace) -> None:
    t.conv(32, 3, 2, 0).conv(64, 3, 1, 0)
    for k in (128, 256, 728, 1024):
        t.branch().conv(k, 1, 2)
        t.depthwise(3).conv(k).depthwise(3).conv(k).pool(3, 1)
    t.depthwise(3).conv(1536).depthwise(3).conv(2048)


def mobilenet_v1(t: Trace) -> None:
    t.conv(32, 3, 2).depthwise(3).conv(64)
    for k in (128, 256, 512, 1024):
        t.depthwise(3, 2).conv(k).depthwise(3).conv(k)


def inverted_residuals(t: Trace, filters: Sequence[int], widths: Sequence[int]) -> None:
    t.conv(32, 3, 2).depthwise(3).conv(16)
    for taps, k, stride in zip(filters, widths, (2, 2, 2, 1, 2, 1), strict=True):
        for step in (stride, 1)[: 1 if k == widths[-1] else 2]:
            t.conv(6 * t.c).depthwise(taps, step).conv(k)
    t.conv(1280).linear(1000)


def shufflenet_v2(t: Trace) -> None:
    t.conv(24, 3, 2).pool(3, 1)
    for half in (58, 116, 232):
        t.branch().depthwise(3, 2).conv(half)
        t.conv(half).depthwise(3, 2).conv(half).depthwise(3).c *= 2
    t.conv(1024)


def regnet(t: Trace, widths: Sequence[int], group_width: int) -> None:
    t.conv(32, 3, 2)
    for k in widths:
        t.branch().conv(k, 1, 2)
        for stride in (2, 1):
            t.conv(k).conv(k, 3, stride, groups=k // group_width)


def convnext_tiny(t: Trace) -> None:
    for k in (96, 192, 384, 768):
        taps = 4 if k == 96 else 2
        t.conv(k, taps, taps, 0).depthwise(7).linear(4 * k, t.size**2).linear(k, t.size**2)


def yolo_v3(t: Trace) -> None:
    t.conv(32, 3)
    for k in (64, 128, 256, 512, 1024):
        t.conv(k, 3, 2).conv(k // 2).conv(k, 3)
        if k >= 256:
            t.branch().conv(255)


def yolo_v5s(t: Trace) -> None:
    t.conv(32, 6, 2, 2)
    for k in (64, 128, 256, 512):
        t.conv(k, 3, 2).branch().conv(k // 2).conv(k // 2).conv(k // 2, 3)
        t.conv(k)


def hrnet_w18(t: Trace) -> None:
    t.conv(64, 3, 2).conv(64, 3, 2).conv(256).conv(18, 3).conv(18, 3)
    for k in (36, 72, 144):
        t.conv(k, 3, 2).conv(k, 3).branch().conv(18)


def esrgan(t: Trace) -> None:
    t.conv(64, 3)
    for grown in range(5):
        t.c = 64 + 32 * grown
        t.conv(32 if grown < 4 else 64, 3)
    t.up(64).conv(64, 3).conv(3, 3)


def srcnn(t: Trace) -> None:
    t.conv(64, 9).conv(32, 5).conv(3, 5)


def stable_diffusion(t: Trace) -> None:
    t.c = 4
    for k in (320, 640, 1280):
        t.conv(k, 3).conv(k, 3).conv(k)
        t.attention(8, k // 8, t.size**2, 77)
        t.conv(k, 3, 2)


def upsampler(t: Trace, widths: Sequence[int], taps: int) -> None:
    """The transposed convolutions of a generator or a decoder, from its smallest map."""
    t.c = widths[0]
    for k in widths[1:]:
        t.transposed(k, taps)


def dla_up(t: Trace) -> None:
    """Deep layer aggregation upsamples each channel by itself."""
    for channels in (256, 128, 64):
        t.c = channels
        t.transposed(channels, 4, groups=channels)


def hifi_gan(t: Trace, width: int) -> None:
    """A vocoder, over as many frames as the trace's size."""

    def convolve(c: int, k: int, taps: int, dilation: int = 1) -> None:
        shapes = (t.batch, c, 1, t.size), (k, c, 1, taps)
        t.layers.append(Conv2d(*shapes, 1, "same", (1, dilation), layout="nhwc"))

    convolve(80, width, 7)
    for stride in (8, 8, 2, 2):
        shapes = (t.batch, width, 1, t.size), (width, width // 2, 1, 2 * stride)
        t.layers.append(ConvTranspose2d(*shapes, (1, stride), (0, stride // 2), layout="nhwc"))
        width, t.size = width // 2, stride * t.size
        for taps, dilation in ((3, 1), (7, 3), (11, 1), (11, 5)):
            convolve(width, width, taps, dilation)
    convolve(width, 1, 7)


def unet_3d(t: Trace) -> None:
    v = Volumes(t, 1, t.size)
    for k in (32, 64, 128):
        v.conv(k).conv(2 * k).scale(0.5, 2 * k)
    v.conv(256).conv(512)
    for k in (256, 128, 64):
        v.scale(2, 3 * k).conv(k).conv(k)
    v.conv(3, (1, 1, 1))


def strided_unet_3d(t: Trace, widths: Sequence[int]) -> None:
    """As in nnU-Net, a convolution halves the volume."""
    v = Volumes(t, 4, t.size).conv(widths[0]).conv(widths[0])
    for k in widths[1:]:
        v.conv(k, stride=2).conv(k)
    for k in reversed(widths[:-1]):
        v.scale(2, 2 * k).conv(k).conv(k)


def vnet(t: Trace) -> None:
    v = Volumes(t, 1, t.size // 2).conv(16, (5, 5, 5))
    for k in (32, 64, 128):
        v.conv(k, (2, 2, 2), 2).conv(k, (5, 5, 5))


def video_resnet(t: Trace, factored: bool) -> None:
    """R3D-18 on 16 frames, or R(2+1)D-18, which splits each filter between space and time."""
    v = Volumes(t, 3, 16).conv(64, (3, 7, 7), (1, 2, 2))
    for k in (64, 128, 256, 512):
        for step in (1 if k == 64 else 2, 1):
            if factored:
                inner = 9 * v.c * k // (3 * v.c + k)
                v.conv(inner, (1, 3, 3), (1, step, step)).conv(k, (3, 1, 1), (step, 1, 1))
            else:
                v.conv(k, stride=step)


def x3d(t: Trace) -> None:
    v = Volumes(t, 3, 13).conv(24, (1, 3, 3), (1, 2, 2))
    for k in (24, 48, 96, 192):
        inner = 9 * k // 4
        for step in (2, 1):
            v.conv(inner, (1, 1, 1)).conv(inner, stride=(1, step, step), groups=inner)
            v.conv(k, (1, 1, 1))


def encoder(t: Trace, width: int, heads: int, tokens: int = 0, keys: int = 0) -> None:
    """A transformer block over `tokens`, which are the trace's size unless given."""
    tokens = tokens or t.size
    t.linear(3 * width, tokens, width)
    t.attention(heads, width // heads, tokens, keys or tokens)
    t.linear(width, tokens, width).linear(4 * width, tokens).linear(width, tokens)


def decoder_step(t: Trace, width: int, heads: int) -> None:
    encoder(t, width, heads, 1, t.size)
    prompt = (t.batch, heads, t.size, width // heads)
    t.layers.append(Attention(prompt, prompt, causal=True, layout="blhd"))


def grouped_attention(t: Trace, heads: int, key_heads: int, width: int) -> None:
    """A decoder's prompt, and then one token against its cache."""
    cache = (t.batch, key_heads, t.size, width)
    t.layers.append(Attention((t.batch, heads, t.size, width), cache, causal=True, layout="blhd"))
    t.layers.append(Attention((t.batch, heads, 1, width), cache))


def vit(t: Trace, width: int, heads: int, patch: int) -> None:
    t.conv(width, patch, patch, 0)
    encoder(t, width, heads, t.size**2 + 1)


def swin_tiny(t: Trace) -> None:
    t.conv(96, 4, 4, 0)
    for stage in range(4):
        width, windows = 96 << stage, (-(-t.size // 7)) ** 2
        t.linear(3 * width, t.size**2, width).attention(windows * (3 << stage), 32, 49, 49)
        t.linear(4 * width, t.size**2, width).linear(width, t.size**2).pool()


class Network(NamedTuple):
    family: str
    """Networks that share layers have one family, and are held out together."""
    trace: Callable[[Trace], object]
    sizes: tuple[int, ...] = (224, 160, 320)
    """Image sizes, or sequence lengths; the usual one first."""

    def layers(self, batch: int, size: int) -> list[Problem]:
        trace = Trace(batch, size)
        self.trace(trace)
        return list(dict.fromkeys(trace.layers))


_TEXT = (128, 32, 384)

NETWORKS = {
    "alexnet": Network("alexnet", alexnet),
    "vgg16": Network("vgg", partial(vgg, depths=(2, 2, 3, 3, 3))),
    "resnet18": Network("resnet", resnet),
    "resnet50": Network("resnet", partial(resnet, inner=64)),
    "wide-resnet50": Network("resnet", partial(resnet, inner=128)),
    "resnext50": Network("resnet", partial(resnet, inner=128, groups=32)),
    "deeplab-v3": Network("resnet", deeplab_v3, (257, 193)),
    "unet": Network("unet", unet, (128, 256, 96)),
    "densenet121": Network("densenet", densenet121),
    "squeezenet1.1": Network("squeezenet", squeezenet),
    "googlenet": Network("inception", googlenet),
    "inception-v3": Network("inception", inception_v3, (299, 203)),
    "xception": Network("xception", xception, (299, 203)),
    "mobilenet-v1": Network("mobilenet", mobilenet_v1),
    "mobilenet-v2": Network(
        "mobilenet",
        partial(inverted_residuals, filters=(3,) * 6, widths=(24, 32, 64, 96, 160, 320)),
    ),
    "efficientnet-b0": Network(
        "mobilenet",
        partial(inverted_residuals, filters=(3, 5, 3, 5, 5, 3), widths=(24, 40, 80, 112, 192, 320)),
    ),
    "shufflenet-v2": Network("shufflenet", shufflenet_v2),
    "regnet-x-400mf": Network("regnet", partial(regnet, widths=(32, 64, 160, 400), group_width=16)),
    "regnet-y-400mf": Network("regnet", partial(regnet, widths=(48, 104, 208, 440), group_width=8)),
    "convnext-tiny": Network("convnext", convnext_tiny),
    "yolo-v3": Network("yolo", yolo_v3, (416, 320)),
    "yolo-v5s": Network("yolo", yolo_v5s, (640, 320)),
    "hrnet-w18": Network("hrnet", hrnet_w18, (256, 192, 384)),
    "esrgan": Network("esrgan", esrgan, (64, 32, 128)),
    "srcnn": Network("srcnn", srcnn, (128, 33, 256)),
    "stable-diffusion": Network("stable-diffusion", stable_diffusion, (32, 64)),
    "vit-b16": Network("transformer-768", partial(vit, width=768, heads=12, patch=16)),
    "bert-base": Network("transformer-768", partial(encoder, width=768, heads=12), _TEXT),
    "gpt2-decode": Network("transformer-768", partial(decoder_step, width=768, heads=12), _TEXT),
    "deit-small": Network("transformer-384", partial(vit, width=384, heads=6, patch=16)),
    "minilm": Network("transformer-384", partial(encoder, width=384, heads=12), _TEXT),
    "t5-small": Network("transformer-512", partial(encoder, width=512, heads=8), _TEXT),
    "bert-large": Network("transformer-1024", partial(encoder, width=1024, heads=16), _TEXT),
    "llama-attention": Network(
        "llama", partial(grouped_attention, heads=32, key_heads=8, width=128), (512, 64, 2048)
    ),
    "swin-tiny": Network("swin", swin_tiny),
    "dcgan": Network("dcgan", partial(upsampler, widths=(512, 256, 128, 64, 3), taps=4), (4, 8)),
    "pose-head": Network("pose", partial(upsampler, widths=(2048, 256, 256, 256), taps=4), (8,)),
    "cyclegan": Network("cyclegan", partial(upsampler, widths=(256, 128, 64), taps=3), (64, 32)),
    "unet-up": Network("unet", partial(upsampler, widths=(512, 256, 128, 64), taps=2), (16, 32)),
    "dla-up": Network("dla", dla_up, (16,)),
    "hifi-gan-v1": Network("hifi-gan", partial(hifi_gan, width=512), (32, 100)),
    "hifi-gan-v2": Network("hifi-gan", partial(hifi_gan, width=128), (100, 400)),
    "unet-3d": Network("unet-3d", unet_3d, (32, 48)),
    "nnunet": Network("unet-3d", partial(strided_unet_3d, widths=(32, 64, 128, 256)), (32, 64)),
    "small-unet-3d": Network("unet-3d", partial(strided_unet_3d, widths=(16, 32, 64)), (48, 64)),
    "vnet": Network("vnet", vnet, (64, 32)),
    "r3d-18": Network("video-resnet", partial(video_resnet, factored=False), (112, 64)),
    "r2plus1d-18": Network("video-resnet", partial(video_resnet, factored=True), (112, 64)),
    "x3d-s": Network("x3d", x3d, (160, 96)),
}

# Lu et al. (2023) ran these at batch 128, unpadded: C, H = W, K, filter, stride.
_IM2WIN = [
    (3, 227, 96, 11, 4),
    (3, 231, 96, 11, 4),
    (3, 227, 64, 7, 2),
    (64, 224, 64, 7, 2),
    (96, 24, 256, 5, 1),
    (256, 12, 512, 3, 1),
    (3, 224, 64, 3, 1),
    (64, 112, 128, 3, 1),
    (64, 56, 64, 3, 1),
    (128, 28, 128, 3, 1),
    (256, 14, 256, 3, 1),
    (512, 7, 512, 3, 1),
]


def im2win_layers(batch: int) -> list[Conv2d]:
    return [
        Conv2d((batch, c, size, size), (k, c, taps, taps), stride, layout="nhwc")
        for c, size, k, taps, stride in _IM2WIN
    ]
