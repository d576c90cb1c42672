"""Pretrained models, each with real inputs. They need `transformers`, its hub, and espeak-ng."""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from scipy import signal
from scipy.io import wavfile
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn import functional

SENTENCES = (
    "The train to the coast was late, so we drank coffee and read the papers on the platform.",
    "Water boils at a lower temperature in the mountains, because the air there is much thinner.",
    "She planted tomatoes along the south wall, where the bricks stay warm long after sunset.",
    "If the meeting ends before noon, we can walk to the harbour and have lunch by the boats.",
)
_SPEECH_RATE = 16000

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class RealModel(NamedTuple):
    module: nn.Module
    """From one tensor to one tensor."""
    x: Tensor
    classes: Callable[[Tensor], Tensor] = lambda logits: logits.argmax(-1)
    """The answers that a user would read from a result."""
    calibration: Tensor | None = None
    """For a convolutional network, other inputs of the same shape."""


class _FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def photographs() -> torch.Tensor:
    """scikit-learn's two sample photographs, and their mirror images, scaled to -1…1."""
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    images = functional.interpolate(images.permute(0, 3, 1, 2) / 127.5 - 1, 224, mode="area")
    return torch.cat([images, images.flip(3)]).contiguous()


def _classifier(name: str) -> nn.Module:
    return _FirstResult(transformers.AutoModelForImageClassification.from_pretrained(name))


def resnet50() -> RealModel:
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    images, mirrored = (((photographs() + 1) / 2 - mean) / deviation).chunk(2)
    return RealModel(_classifier("microsoft/resnet-50"), images, calibration=mirrored)


def vit() -> RealModel:
    return RealModel(_classifier("google/vit-base-patch16-224"), photographs()[:2])


def bert() -> RealModel:
    """It fills in every tenth word of a paragraph."""
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(" ".join(SENTENCES), return_tensors="pt").input_ids
    tokens[:, 5:-1:10] = tokenizer.mask_token_id
    return RealModel(_FirstResult(transformers.AutoModelForMaskedLM.from_pretrained(name)), tokens)


def whisper() -> RealModel:
    """Its classes are the tokens that the float32 decoder expects, at each place in the text."""
    name, text = "openai/whisper-tiny", " ".join(SENTENCES)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-w", path := Path(folder, "speech.wav"), text], check=True)
        rate, samples = wavfile.read(path)
    speech = signal.resample_poly(samples / 2**15, _SPEECH_RATE, rate)
    x = processor(speech, sampling_rate=_SPEECH_RATE, return_tensors="pt").input_features
    tokens = processor.tokenizer(" " + text, return_tensors="pt").input_ids[:, :-1]

    def classes(encoded: Tensor) -> Tensor:
        return model(encoder_outputs=(encoded,), decoder_input_ids=tokens).logits.argmax(-1)

    return RealModel(_FirstResult(model.model.encoder), x, classes)


REAL_MODELS = {"ResNet-50": resnet50, "ViT-B/16": vit, "BERT": bert, "Whisper": whisper}
