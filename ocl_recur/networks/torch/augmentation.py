"""Image augmentation on the device. Shapes are static and no value is read back, so a CUDA graph can capture it.

Random numbers come from torch's global generator. Images are rows × channels × height × width.
"""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ocl_recur.preprocessing.invariance import FLIP, MAX_SHIFT_FRACTION, SHIFT_X, SHIFT_Y

RAMP_REPLAY_COUNT = 20.0


def compute_ramp(replay_counts: Tensor) -> Tensor:
    """Return a strength of augmentation that is 0 for a new row, 1/2 at `RAMP_REPLAY_COUNT`, and tends to 1."""
    return replay_counts / (replay_counts + RAMP_REPLAY_COUNT)


def flip_and_shift(images: Tensor, is_allowed: Tensor) -> Tensor:
    """Flip half of the images, and shift each by whole pixels. `is_allowed` is rows × transforms."""
    uniform = torch.rand(is_allowed.shape, device=images.device, dtype=images.dtype)
    coordinates = []
    for transform, side in ((SHIFT_X, images.shape[3]), (SHIFT_Y, images.shape[2])):
        max_shift = int(MAX_SHIFT_FRACTION * side)
        shifts = ((uniform[:, transform] * (2 * max_shift + 1)).floor() - max_shift) * is_allowed[:, transform]
        coordinates.append(2 * (_get_pixel_centers(side, images) + shifts[:, None] / side) - 1)
    x, y = coordinates
    x = torch.where((is_allowed[:, FLIP] & (uniform[:, FLIP] < 0.5))[:, None], -x, x)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=3)
    return grid_sample(images, grid, mode="nearest", padding_mode="reflection", align_corners=False)


def mix_images(images: Tensor, targets: Tensor, probabilities: Tensor, first_partner: int) -> tuple[Tensor, Tensor]:
    """Mix each image and its one-hot target, with its probability, with a row from index `first_partner` on.

    Half of the mixed rows get CutMix (Yun et al., 2019), and half mixup (Zhang et al., 2018).
    """
    amount, draw, kind, *box_centers = torch.rand(5, len(images), device=images.device)
    partners = torch.randint(first_partner, len(images), (len(images),), device=images.device)
    amount, is_blended = amount * (draw < probabilities), kind < 0.5
    half_side = (amount * ~is_blended).sqrt()[:, None] / 2
    in_rows, in_columns = (
        (_get_pixel_centers(side, amount) - center[:, None]).abs() < half_side
        for side, center in zip(images.shape[2:], box_centers, strict=True)
    )
    fractions = (in_rows[:, :, None] & in_columns[:, None]) + (amount * is_blended / 2)[:, None, None]
    return (
        images.lerp(images[partners], fractions[:, None].to(images.dtype)),
        targets.lerp(targets[partners], fractions.mean(dim=(1, 2))[:, None].to(targets.dtype)),
    )


def _get_pixel_centers(side: int, like: Tensor) -> Tensor:
    """Return the coordinates of `side` pixels, from 0 to 1."""
    return torch.linspace(0.5 / side, 1 - 0.5 / side, side, device=like.device, dtype=like.dtype)
