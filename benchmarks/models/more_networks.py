"""Networks in which much happens between the layers, with random weights.

The transformers and EfficientNet are Hugging Face's classes, made from their configurations.
"""

from collections.abc import Callable
from typing import Any

import networks
import torch
from torch import Tensor, nn
from torch.nn import functional


class _FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def _hugging_face(kind: str, **settings: Any) -> nn.Module:
    import transformers

    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))


def bert(width: int, depth: int) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    return _FirstResult(_hugging_face("bert", **sizes))


def whisper_encoder() -> nn.Module:
    return _FirstResult(_hugging_face("whisper", decoder_layers=1).encoder)


def efficientnet_b0() -> nn.Module:
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    return _FirstResult(_hugging_face("efficientnet", image_size=224, **sizes))


def _unit(c: int, k: int, taps: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(c, k, taps, stride, taps // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(k), nn.SiLU(True))


class _SplitBlock(nn.Module):
    """Half of the channels go through pairs of convolutions, and every pair's result is kept."""

    def __init__(self, c: int, k: int, pairs: int, shortcut: bool = False) -> None:
        super().__init__()
        half, self.shortcut = k // 2, shortcut
        self.first, self.last = _unit(c, k), _unit((2 + pairs) * half, k)
        self.pairs = nn.ModuleList(
            nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(pairs)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]) if self.shortcut else pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """In the style and at the size of YOLOv8-n."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(_unit(k // 2, k, 3, 2), _SplitBlock(k, k, pairs, shortcut=True))
            for k, pairs in ((32, 1), (64, 2), (128, 2), (256, 1))
        ]
        self.stages = nn.ModuleList([nn.Sequential(_unit(3, 16, 3, 2), *stages[:2]), *stages[2:]])
        self.narrow, self.widen = _unit(256, 128), _unit(512, 256)
        self.up = nn.ModuleList([_SplitBlock(384, 128, 1), _SplitBlock(192, 64, 1)])
        self.shrink = nn.ModuleList(_unit(k, k, 3, 2) for k in (64, 128))
        self.down = nn.ModuleList([_SplitBlock(192, 128, 1), _SplitBlock(384, 256, 1)])
        self.heads = nn.ModuleList(
            nn.ModuleList(
                nn.Sequential(_unit(c, k, 3), _unit(k, k, 3), nn.Conv2d(k, k, 1)) for k in (64, 80)
            )
            for c in (64, 128, 256)
        )

    def forward(self, x: Tensor) -> Tensor:
        levels = [x := stage(x) for stage in self.stages]
        pooled = [self.narrow(x)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        levels[2] = self.widen(torch.cat(pooled, 1))
        for level, block in zip((1, 0), self.up, strict=True):
            larger = functional.interpolate(levels[level + 1], scale_factor=2)
            levels[level] = block(torch.cat([larger, levels[level]], 1))
        for level, shrink, block in zip((1, 2), self.shrink, self.down, strict=True):
            levels[level] = block(torch.cat([shrink(levels[level - 1]), levels[level]], 1))
        maps = [
            torch.cat([head(level) for head in heads], 1).flatten(2)
            for level, heads in zip(levels, self.heads, strict=True)
        ]
        sides, classes = torch.cat(maps, 2).split([64, 80], 1)
        return torch.cat(
            [sides.unflatten(1, (4, 16)).softmax(2).flatten(1, 2), classes.sigmoid()], 1
        )


def _normed_convolution(c: int, k: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, c, 1e-6), nn.SiLU(), nn.Conv2d(c, k, 3, padding=1)]


def _decoder_block(c: int, k: int) -> nn.Module:
    body = [*_normed_convolution(c, k), *_normed_convolution(k, k)]
    return networks.Residual(body, [nn.Conv2d(c, k, 1)] if c != k else [])


class _PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.GroupNorm(32, width, 1e-6), networks.Attention(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.attention(self.norm(x).flatten(2).transpose(-2, -1)).transpose(
            -2, -1
        ).reshape(x.shape)


def vae_decoder() -> nn.Module:
    """Stable Diffusion's."""
    layers = [nn.Conv2d(4, 4, 1), nn.Conv2d(4, 512, 3, padding=1), _decoder_block(512, 512)]
    layers += [_PixelAttention(512), _decoder_block(512, 512)]
    for c, k in ((512, 512), (512, 512), (512, 256), (256, 128)):
        layers += [_decoder_block(c, k), _decoder_block(k, k), _decoder_block(k, k)]
        if k > 128:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(k, k, 3, padding=1)]
    return nn.Sequential(*layers, *_normed_convolution(128, 3))


class _DilatedBlock(nn.Module):
    def __init__(self, width: int, taps: int) -> None:
        super().__init__()

        def activated(dilation: int) -> list[nn.Module]:
            padding = taps // 2 * dilation
            return [nn.LeakyReLU(0.1), nn.Conv1d(width, width, taps, 1, padding, dilation)]

        self.pairs = nn.ModuleList(nn.Sequential(*activated(d), *activated(1)) for d in (1, 3, 5))

    def forward(self, x: Tensor) -> Tensor:
        for pair in self.pairs:
            x = pair(x) + x
        return x


class Vocoder(nn.Module):
    """In the style and at the size of HiFi-GAN V1's generator: 256 samples for each mel frame."""

    def __init__(self) -> None:
        super().__init__()
        widths, strides = (256, 128, 64, 32), (8, 8, 2, 2)
        self.first, self.last = nn.Conv1d(80, 512, 7, padding=3), nn.Conv1d(32, 1, 7, padding=3)
        self.up = nn.ModuleList(
            nn.ConvTranspose1d(2 * k, k, 2 * stride, stride, stride // 2)
            for k, stride in zip(widths, strides, strict=True)
        )
        self.blocks = nn.ModuleList(
            nn.ModuleList(_DilatedBlock(k, taps) for taps in (3, 7, 11)) for k in widths
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for up, (short, medium, long) in zip(self.up, self.blocks, strict=True):
            x = up(functional.leaky_relu(x, 0.1))
            x = (short(x) + medium(x) + long(x)) / 3
        return torch.tanh(self.last(functional.leaky_relu(x)))


# Each with the shape of one input, which is of tokens if it has one axis.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "mobilenet_v2": (networks.mobilenet_v2, (3, 224, 224)),
    "efficientnet_b0": (efficientnet_b0, (3, 224, 224)),
    "minilm": (lambda: bert(384, 6), (32,)),
    "bert": (lambda: bert(768, 12), (128,)),
    "vit_b16": (networks.VisionTransformer, (3, 224, 224)),
    "whisper": (whisper_encoder, (80, 3000)),
    **{
        name: (make, (3, edge, edge))
        for name, (make, edge) in networks.NETWORKS.items()
        if name in ("vgg16", "unet", "resnet18", "resnet50")
    },
    "detector": (Detector, (3, 640, 640)),
    "vocoder": (Vocoder, (80, 100)),
    "vae_decoder": (vae_decoder, (4, 16, 16)),
}


def build(name: str, batch: int) -> tuple[nn.Module, Tensor]:
    """The network in eval mode, and an input."""
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    model = networks.initialized(make())
    return model, torch.randn(batch, *shape) if shape[1:] else torch.randint(9999, (batch, *shape))
