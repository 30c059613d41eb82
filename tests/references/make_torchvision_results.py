"""Write torchvision_results.npz. It needs torchvision, which the tests themselves do not."""

from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

torch.manual_seed(0)
picture = torch.rand(3, 6, 9)
normalize = v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.25, 0.5])

results = {"horizontal": [F.horizontal_flip(picture)], "vertical": [F.vertical_flip(picture)]}
for mode in "constant", "edge", "reflect", "symmetric":
    crop = v2.RandomCrop((6, 9), padding=2, padding_mode=mode)
    results[mode] = torch.stack([crop(picture) for _ in range(1000)]).unique(dim=0)  # every place
for degrees in -100, 17, 40:
    results[f"nearest {degrees}"] = [v2.RandomRotation((degrees, degrees))(picture)]
    # With a fill, torchvision darkens the edge twice over. Without one, it blends with black once.
    results[f"bilinear {degrees}"] = [F.rotate(picture, degrees, InterpolationMode.BILINEAR)]

arrays = {name: normalize(torch.stack(list(pictures))).numpy() for name, pictures in results.items()}
np.savez_compressed(Path(__file__).with_name("torchvision_results.npz"), picture=picture.numpy(), **arrays)
