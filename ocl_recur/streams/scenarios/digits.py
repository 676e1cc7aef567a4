"""A generator of small digit images, rendered from randomly perturbed strokes. It needs no download."""

import numpy as np

from ocl_recur.streams.scenarios.samplers import BatchGenerator

# One polyline per digit. Each vertex is written as the digits x and y on a 10 × 10 grid, with y pointing down.
DIGIT_STROKES = (
    "40 22 26 49 69 87 82 60 40",
    "32 60 69",
    "22 40 70 82 74 29 89",
    "21 50 81 44 86 68 49 28",
    "69 60 16 96",
    "80 30 24 63 86 68 49 28",
    "70 42 26 39 69 87 65 36",
    "10 80 49",
    "54 22 50 82 27 59 87 54",
    "83 54 23 31 50 81 83 69",
)
POINTS_PER_STROKE = 32  # enough for the Gaussian dots to form a continuous line
# Lengths are fractions of the image's side.
DIGIT_SIZE_FRACTION = 0.65
STROKE_WIDTH_STD = 0.045
VERTEX_JITTER_STD = 0.03
TRANSLATION_STD = 0.04
LINEAR_DISTORTION_STD = 0.12  # of the noise added to each entry of the 2 × 2 identity matrix
MAX_GAUSSIAN_EXPONENT = 30  # keeps products of Gaussians out of the denormal range, where arithmetic is very slow


def _interpolate_stroke(stroke: str) -> np.ndarray:
    """Return equally spaced points along `stroke`, as an array of shape (POINTS_PER_STROKE, max vertices + 2).

    Each row holds the point's interpolation weights on the vertices, padded with zeros, and then its x and y.
    """
    vertices = (np.array([divmod(int(vertex), 10) for vertex in stroke.split()]) / 9 - 0.5) * DIGIT_SIZE_FRACTION
    arc_lengths = np.concatenate([[0], np.linalg.norm(np.diff(vertices, axis=0), axis=1).cumsum()])
    max_vertex_count = max(len(other.split()) for other in DIGIT_STROKES)
    positions = np.linspace(0, arc_lengths[-1], POINTS_PER_STROKE)
    one_hot_vertices = np.eye(max_vertex_count, len(vertices))
    weights = np.column_stack([np.interp(positions, arc_lengths, one_hot) for one_hot in one_hot_vertices])
    return np.column_stack([weights, weights[:, : len(vertices)] @ vertices])


def create_digit_generator(seed: int, image_size: int) -> BatchGenerator:
    """Return a generator of flattened `image_size` × `image_size` images in [0, 1], labelled 0 to 9."""
    rng, strokes = np.random.default_rng(seed), np.array([_interpolate_stroke(stroke) for stroke in DIGIT_STROKES])
    vertex_weights, template_points = strokes[..., :-2], strokes[..., -2:]
    pixel_centres = ((np.arange(image_size) + 0.5) / image_size - 0.5).astype(np.float32)

    def generate_batch(row_count: int) -> tuple[np.ndarray, np.ndarray]:
        y = rng.integers(len(DIGIT_STROKES), size=row_count)
        jitter = rng.normal(0, VERTEX_JITTER_STD, (row_count, vertex_weights.shape[-1], 2))
        linear_maps = np.eye(2) + rng.normal(0, LINEAR_DISTORTION_STD, (row_count, 2, 2))
        translations = rng.normal(0, TRANSLATION_STD, (row_count, 1, 2))
        points = (template_points[y] + vertex_weights[y] @ jitter) @ linear_maps + translations
        # A 2-D Gaussian is the product of one along x and one along y, so one matrix product sums all the dots.
        exponents = np.square((points.astype(np.float32)[..., None] - pixel_centres) / STROKE_WIDTH_STD) / 2
        gaussians = np.exp(-np.minimum(exponents, MAX_GAUSSIAN_EXPONENT))
        images = gaussians[:, :, 1].transpose(0, 2, 1) @ gaussians[:, :, 0]
        return (np.round(np.tanh(images / 2) * 255) / 255).reshape(row_count, -1), y

    return generate_batch
