"""CNNs trained from scratch on image streams: the default beside a plain PyTorch loop, and the recipe's ablation.

python benchmarks/deep.py DATA.npz {streams,ablation,published} [--device cuda] [--workers N]

The file has `X` (uint8, rows × 3 × height × width), `y` and the mask `is_test`, for at least 100 classes.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from deep_streams import STREAM_KINDS, ImageStream, build_stream
from tables import print_table
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel

from ocl_recur import PoolClassifier
from ocl_recur.metrics import context_f1
from ocl_recur.networks.torch.architectures import resnet18, small_cnn
from ocl_recur.networks.torch.augmentation import flip_and_shift

SEEDS = range(3)
PLAIN_LOOP, PLAIN_BATCH_SIZE, PLAIN_REPLAY_BATCH_SIZE = "plain loop", 10, 64
SIZES = {"small": (20, small_cnn, 400), "full": (100, resnet18, 2000)}
"""The class count, the network and the budget."""
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "`replay`": {"method": "replay"},
    "separate networks": {"options": {"sharing": False}},
    "no augmentation": {"augmentation": None},
    "reservoir buffer": {"buffer": "reservoir"},
    "one step": {"options": {"steps": 1}},
    "no averaging": {"options": {"network": {"averaging": 1}}},
    **{
        f"`{name}={value}`": {"options": {"network": {name: value}}}
        for name, value in (
            *product(("muon_rate", "pull_rate", "mixing", "smoothing", "logit_adjustment"), [0]),
            *product(("centering", "flip_averaging"), [False]),
        )
    },
}
TABLES = {
    "streams": ("small", STREAM_KINDS, ["default", "`replay`", PLAIN_LOOP]),
    "ablation": ("small", ["split", "domains", "relabelled"], list(VARIANTS)),
    "published": ("full", ["split"], ["default", PLAIN_LOOP]),
}


def run_plain_loop(stream: ImageStream, module: torch.nn.Module, budget: int, device: str) -> tuple[float, float]:
    """Reservoir replay with AdamW, flips, shifts and averaged weights. Return the online and the final accuracy."""
    X, y, _, test_X, test_y = (torch.from_numpy(column).to(device) for column in stream)
    module.to(device).eval()(X[:1] / 255)  # initializes lazy layers
    module.to(memory_format=torch.channels_last)

    def update_average(averages: list, tensors: list, count: Any) -> None:
        pairs = [pair for pair in zip(averages, tensors, strict=True) if pair[0].is_floating_point()]
        if pairs:
            torch._foreach_lerp_(*zip(*pairs, strict=True), max(0.003, 7 / (7 + start / PLAIN_BATCH_SIZE)))

    average = AveragedModel(module, multi_avg_fn=update_average, use_buffers=True).eval()
    optimizer = torch.optim.AdamW(module.parameters(), 1e-3, weight_decay=0.05, fused=True)
    stored, correct_counts = torch.arange(budget), 0
    for start in range(0, len(y), PLAIN_BATCH_SIZE):
        new = torch.arange(start, min(start + PLAIN_BATCH_SIZE, len(y)))
        with torch.no_grad():
            predictions = torch.stack([network.eval()(X[new] / 255).argmax(dim=1) for network in (module, average)])
        correct_counts += (predictions == y[new]).sum(dim=1)
        rows = torch.cat([new, stored[torch.randint(max(min(start, budget), 1), [PLAIN_REPLAY_BATCH_SIZE])]]).to(device)
        inputs = flip_and_shift(X[rows] / 255, torch.ones(len(rows), 3, dtype=torch.bool, device=device))
        optimizer.zero_grad()
        cross_entropy(module.train()(inputs.contiguous(memory_format=torch.channels_last)), y[rows]).backward()
        optimizer.step()
        average.update_parameters(module)
        slots = new.where(new < budget, (torch.rand(len(new)) * (new + 1)).long())
        stored[slots[slots < budget]] = new[slots < budget]
    with torch.no_grad():
        predictions = torch.cat([average(batch / 255).argmax(dim=1) for batch in test_X.split(500)])
    return float(torch.as_tensor(correct_counts).max()) / len(y), float((predictions == test_y).float().mean())


def run_variant(path: str, device: str, size: str, variant: str, kind: str, seed: int, **arguments: Any) -> list[float]:
    """Return the online and the final accuracy in percent, C-F1, and the seconds."""
    class_count, create_module, budget = SIZES[size]
    stream, start_time = build_stream(path, kind, class_count, seed), time.perf_counter()
    if variant == PLAIN_LOOP:
        torch.manual_seed(seed)
        (online, final), concept_f1 = run_plain_loop(stream, create_module(class_count), budget, device), np.nan
    else:
        arguments |= VARIANTS[variant] | {"budget": budget, "device": device}
        model = PoolClassifier(seed, module=partial(create_module, class_count), **arguments)
        trace = model.prequential(stream.X, stream.y)
        online = np.mean(trace.y_pred == stream.y)
        final = np.mean(model.predict_many(stream.test_X, concept="any") == stream.test_y)
        concept_f1 = context_f1(stream.concepts, trace.concept) if model.has_concepts else np.nan
    return [100 * online, 100 * final, concept_f1, time.perf_counter() - start_time]


def format_results(kind: str, results: np.ndarray) -> str:
    """Format seeds × results. A test row does not determine its label on `relabelled`, so that is scored online."""
    accuracies = results[:, 0 if kind == "relabelled" else 1]
    return f"{accuracies.mean():.1f} ± {accuracies.std(ddof=1):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    size, kinds, variants = TABLES[arguments.table]
    jobs = zip(*product(variants, kinds, SEEDS), strict=True)
    with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as executor:
        results = np.array([*executor.map(partial(run_variant, arguments.path, arguments.device, size), *jobs)])
    print_table(
        ["", *(f"`{kind}`" for kind in kinds), "lowest C-F1", "seconds"],
        (
            [
                variant,
                *map(format_results, kinds, table),
                f"{table[..., 2].mean(1).min():.2f}",
                f"{table[..., 3].mean():.0f}",
            ]
            for variant, table in zip(variants, results.reshape(len(variants), len(kinds), len(SEEDS), -1), strict=True)
        ),
    )


if __name__ == "__main__":
    main()
