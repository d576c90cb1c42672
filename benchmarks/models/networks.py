"""The benchmark's networks, as their papers define them, with random weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


def _normed(c: int, k: int, taps: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(c, k, taps, stride, taps // 2, groups=groups, bias=False), nn.BatchNorm2d(k)]


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


def vgg16_features() -> nn.Module:
    layers: list[nn.Module] = []
    c = 3
    for k, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            layers += [nn.Conv2d(c, k, 3, padding=1), nn.ReLU(inplace=True)]
            c = k
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """With padded convolutions and batch norm, as it is mostly used today."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()

        def twice(c: int, k: int) -> nn.Module:
            return nn.Sequential(*_normed(c, k, 3), nn.ReLU(True), *_normed(k, k, 3), nn.ReLU(True))

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * k, k, 2, 2) for k in widths[-2::-1])
        self.up = nn.ModuleList(twice(2 * k, k) for k in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skips.pop(), widen(x)], dim=1))
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        y += self.shortcut(x)
        return y


def resnet(depths: tuple[int, ...], bottleneck: bool) -> nn.Module:
    layers = [*_normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    c = 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        k = 4 * width if bottleneck else width
        for index in range(depth):
            stride = 2 if stage and not index else 1
            if bottleneck:
                body = [*_normed(c, width, 1), nn.ReLU(True), *_normed(width, width, 3, stride)]
                body += [nn.ReLU(True), *_normed(width, k, 1)]
            else:
                body = [*_normed(c, k, 3, stride), nn.ReLU(True), *_normed(k, k, 3)]
            layers += [Residual(body, _normed(c, k, 1, stride) if c != k else []), nn.ReLU(True)]
            c = k
    return nn.Sequential(*layers, *_classifier(c))


def mobilenet_v2() -> nn.Module:
    layers = [*_normed(3, 32, 3, 2), nn.ReLU6(True)]
    c = 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for k, repeats, first_stride in stages:
        for stride in (first_stride, *[1] * (repeats - 1)):
            wide = c if k == 16 else 6 * c
            body = [*_normed(c, wide, 1), nn.ReLU6(True)] if wide != c else []
            body += [*_normed(wide, wide, 3, stride, wide), nn.ReLU6(True), *_normed(wide, k, 1)]
            layers.append(Residual(body, []) if c == k else nn.Sequential(*body))
            c = k
    return nn.Sequential(*layers, *_normed(c, 1280, 1), nn.ReLU6(True), *_classifier(1280))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = functional.scaled_dot_product_attention(q, k, v)
        return self.project(mixed.transpose(1, 2).flatten(2))


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 768, heads: int = 12, depth: int = 12) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, width, 16, 16)
        self.token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 197, width))
        self.blocks = nn.Sequential()
        for _ in range(depth):
            mlp = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
            for body in ([Attention(width, heads)], mlp):
                self.blocks.append(Residual([nn.LayerNorm(width), *body], []))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1000))

    def forward(self, x: Tensor) -> Tensor:
        patches = self.embed(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), patches], dim=1) + self.positions
        return self.head(self.blocks(x)[:, 0])


# Each with the edge of its input image.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "vgg16": (vgg16_features, 224),
    "unet": (UNet, 256),
    "resnet18": (lambda: resnet((2, 2, 2, 2), bottleneck=False), 224),
    "resnet50": (lambda: resnet((3, 4, 6, 3), bottleneck=True), 224),
    "mobilenet_v2": (mobilenet_v2, 224),
    "vit_b16": (VisionTransformer, 224),
}


def initialized(model: nn.Module) -> nn.Module:
    """In eval mode, with weights under which activations keep their scale through the depth."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.6, 1.0)
            nn.init.normal_(module.bias, std=0.1)
            nn.init.normal_(module.running_mean, std=0.1)
            nn.init.uniform_(module.running_var, 0.8, 1.2)
    return model.eval()


def build(name: str, batch: int) -> tuple[nn.Module, Tensor]:
    """The network in eval mode, and an input."""
    torch.manual_seed(0)
    make, edge = NETWORKS[name]
    return initialized(make()), torch.randn(batch, 3, edge, edge)
