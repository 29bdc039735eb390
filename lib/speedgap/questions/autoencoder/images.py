"""The autoencoder's data: the Extended Yale B faces if the user has them, else generated images."""

from pathlib import Path

import numpy as np
import scipy.io
import torch

HEIGHT, WIDTH, COUNT = 42, 48, 2432


def generated_images(count: int = COUNT, seed: int = 0) -> torch.Tensor:
    """Smooth noise between 0 and 1, in the faces' shape. The arithmetic does not depend on the content."""
    coarse = torch.rand(count, 1, 7, 8, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, (HEIGHT, WIDTH), mode="bilinear")


def load_faces(path: str | Path) -> torch.Tensor:
    """Read `YaleBCrop025.mat`, person by person, scaled so that the brightest pixel is 1."""
    with Path(path).expanduser().open("rb") as file:
        try:
            faces = scipy.io.loadmat(file).get("Y")
        except Exception as error:  # SciPy raises a different type for each kind of damage
            raise ValueError(f"{path} is not a MATLAB file of version 7 or older: {error}") from error
    if faces is None or faces.ndim != 3 or len(faces) != HEIGHT * WIDTH:
        found = "no Y" if faces is None else f"shape {faces.shape}"
        raise ValueError(f"{path} must hold Y, of shape ({HEIGHT * WIDTH}, images, people); found {found}")
    images = np.ascontiguousarray(faces.T, dtype=np.float32).reshape(-1, 1, HEIGHT, WIDTH)
    return torch.from_numpy(images / (images.max() or 1))
