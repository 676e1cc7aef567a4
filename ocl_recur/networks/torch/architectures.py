"""The convolutional networks that `--module` names. Each takes images of any size and number of channels."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn

RESNET_WIDTH = 64
SLIM_RESNET_WIDTH = 20  # as in Lopez-Paz and Ranzato, 2017
SMALL_CNN_WIDTHS = (32, 64, 128)


def resnet18(output_count: int, width: int = RESNET_WIDTH) -> nn.Module:
    """Return a ResNet-18 (He et al., 2016) in its form for small images: a 3 × 3 first layer, and no pooling after it.

    Parameters
    ----------
    output_count
        The number of classes or regression targets.
    width
        The number of channels in the first of the four stages. Each later stage doubles it.

    Examples
    --------
    >>> from functools import partial
    >>> from ocl_recur import PoolClassifier
    >>> model = PoolClassifier(module=partial(resnet18, 100))
    """
    layers: list[nn.Module] = [_create_convolution(None, width), nn.ReLU()]
    for in_channels, out_channels in pairwise([width, width, 2 * width, 4 * width, 8 * width]):
        layers += [ResidualBlock(in_channels, out_channels), ResidualBlock(out_channels, out_channels)]
    return nn.Sequential(*layers, *_create_head(8 * width, output_count))


def slim_resnet18(output_count: int) -> nn.Module:
    """Return `resnet18` with 20 channels in the first stage, and a tenth of the weights.

    Parameters
    ----------
    output_count
        The number of classes or regression targets.
    """
    return resnet18(output_count, SLIM_RESNET_WIDTH)


def small_cnn(output_count: int) -> nn.Module:
    """Return three stages of convolution, BatchNorm and max pooling, with about 100,000 weights.

    Parameters
    ----------
    output_count
        The number of classes or regression targets.
    """
    layers: list[nn.Module] = []
    for in_channels, out_channels in zip((None, *SMALL_CNN_WIDTHS), SMALL_CNN_WIDTHS, strict=False):
        layers += [_create_convolution(in_channels, out_channels), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    return nn.Sequential(*layers, *_create_head(SMALL_CNN_WIDTHS[-1], output_count))


class ResidualBlock(nn.Module):
    """Two convolutions beside a shortcut. A block that widens its input also halves its resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.residual = nn.Sequential(
            _create_convolution(in_channels, out_channels, stride),
            nn.ReLU(),
            _create_convolution(out_channels, out_channels),
        )
        self.shortcut = nn.Identity() if stride == 1 else _create_convolution(in_channels, out_channels, stride, 1)

    def forward(self, X: Tensor) -> Tensor:
        return (self.residual(X) + self.shortcut(X)).relu()


def _create_convolution(in_channels: int | None, out_channels: int, stride: int = 1, kernel_size: int = 3) -> nn.Module:
    """Return a convolution followed by BatchNorm. If `in_channels` is None, the first batch determines it."""
    arguments = (out_channels, kernel_size, stride, kernel_size // 2)
    convolution = (
        nn.LazyConv2d(*arguments, bias=False) if in_channels is None else nn.Conv2d(in_channels, *arguments, bias=False)
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


def _create_head(feature_count: int, output_count: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(feature_count, output_count)]


ARCHITECTURES: dict[str, Callable[[int], nn.Module]] = {
    "resnet18": resnet18,
    "slim-resnet18": slim_resnet18,
    "small-cnn": small_cnn,
}
