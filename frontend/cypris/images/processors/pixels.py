"""Pixels for the families that transformers has no processor for."""

import numpy as np
from PIL.Image import Image as Picture

Channels = tuple[float, float, float]


def normalized(picture: Picture, mean: Channels, deviation: Channels) -> np.ndarray:
    """[3, height, width]"""
    shares = np.asarray(picture, np.float32) / 255
    return ((shares - np.array(mean, np.float32)) / np.array(deviation, np.float32)).transpose(2, 0, 1)
