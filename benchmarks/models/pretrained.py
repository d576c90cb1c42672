"""Checks logits on real weights against eager PyTorch. Needs `transformers` and its model hub.

python benchmarks/models/pretrained.py [MODEL…]
"""

import sys

import torch
from real_models import photographs
from transformers import AutoModelForImageClassification

from kernelpick.torch import optimize

MODELS = ("microsoft/resnet-50", "google/vit-base-patch16-224")
MAX_ERROR = 1e-4


def main() -> None:
    images, passed = photographs(), True
    for name in sys.argv[1:] or MODELS:
        model = AutoModelForImageClassification.from_pretrained(name).eval()
        with torch.no_grad():
            wanted = model(images).logits
            for way, fast in (
                ("optimize", optimize(model, (images[:1],))),
                ("torch.compile", torch.compile(model, backend="kernelpick")),
            ):
                logits = fast(images).logits
                error = float(((logits - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
                same = torch.equal(logits.argmax(1), wanted.argmax(1))
                # No difference at all would mean that PyTorch ran the whole model.
                passed &= same and 0 < error < MAX_ERROR
                print(f"{name}, {way}: relative error {error:.1e}, same top classes: {same}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
