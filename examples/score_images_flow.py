"""Scores camera-sized photos with ResNet-18: first with no loader workers, and then with those that the card advises.

pip install torch pillow safetensors huggingface_hub
python examples/score_images_flow.py run --run-id-file slow.txt
python examples/score_images_flow.py run --workers 4 --run-id-file fixed.txt
gpucal compare ScoreImagesFlow/$(cat slow.txt)/score ScoreImagesFlow/$(cat fixed.txt)/score
"""

import io
from collections import OrderedDict

from metaflow import FlowSpec, Parameter, current, resources, step

import gpucal_flow as gc
from gpucal_flow import gpu_profile

MODEL, SIDE = "timm/resnet18.a1_in1k", 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resnet18():
    """What `timm.create_model("resnet18.a1_in1k", pretrained=True)` gives, with no need for timm or torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs: int, width: int) -> None:
            super().__init__()
            stride = width // inputs
            self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
            shortcut = (nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)) if stride > 1 else ()
            self.downsample = nn.Sequential(*shortcut)

        def forward(self, values):
            return (self.bn2(self.conv2(self.bn1(self.conv1(values)).relu())) + self.downsample(values)).relu()

    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers |= {"relu": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for number, (inputs, width) in enumerate(((64, 64), (64, 128), (128, 256), (256, 512)), start=1):
        layers[f"layer{number}"] = nn.Sequential(Block(inputs, width), Block(width, width))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential(layers)
    model.load_state_dict(load_file(hf_hub_download(MODEL, "model.safetensors")))
    return model.eval()


class Photos:
    def __init__(self, jpegs: list[bytes], count: int) -> None:
        self.jpegs, self.count = jpegs, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int):
        import numpy as np
        from PIL import Image, ImageOps

        image = ImageOps.fit(Image.open(io.BytesIO(self.jpegs[index % len(self.jpegs)])).convert("RGB"), (SIDE, SIDE))
        return ((np.asarray(image) / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)


class ScoreImagesFlow(FlowSpec):
    workers = Parameter("workers", default=0, help="The DataLoader's.")
    photos = Parameter("photos", default=512)
    batch = Parameter("batch", default=8)

    @step
    def start(self) -> None:
        """Draws a few pictures of 12 megapixels, which stand in for your photos."""
        from PIL import Image, ImageOps

        self.jpegs = []
        for colour in ("crimson", "teal", "gold"):
            fractal = Image.effect_mandelbrot((1000, 750), (-2, -1.1, 1, 1.1), 60).resize((4000, 3000))
            grainy = Image.blend(fractal, Image.effect_noise(fractal.size, 64), 0.2)
            ImageOps.colorize(grainy, "black", colour).save(file := io.BytesIO(), "JPEG", quality=90)
            self.jpegs.append(file.getvalue())
        self.next(self.score)

    @gpu_profile
    @resources(gpu=1, cpu=8, memory=8000)
    @step
    def score(self) -> None:
        import torch
        from torch.utils.data import DataLoader

        device = "cuda" if torch.cuda.is_available() else "cpu"
        model, self.labels = resnet18().to(device), []
        loader = DataLoader(Photos(self.jpegs, self.photos), batch_size=self.batch, num_workers=self.workers)
        with torch.inference_mode(), torch.autocast(device, enabled=device == "cuda"):
            for images in loader:
                self.labels += model(images.to(device)).argmax(1).cpu().tolist()
        self.scored_in = current.pathspec
        self.next(self.end)

    @step
    def end(self) -> None:
        print(gc.load(self.scored_in))


if __name__ == "__main__":
    ScoreImagesFlow()
