"""The pool in a River pipeline, compared with a River tree, on a stream with two alternating rules."""

from itertools import chain

from river import compose, evaluate, metrics, tree
from river.datasets import synth

from ocl_recur import PoolClassifier


def generate_stream():
    rules = [0, 2, 0, 2, 0, 2]
    return chain.from_iterable(synth.Sine(rule, seed=visit).take(600) for visit, rule in enumerate(rules))


pool = PoolClassifier(on_event=lambda event: print(f"row {event.row}: {event.kind} to concept {event.target}"))
for model in (pool, tree.HoeffdingAdaptiveTreeClassifier(seed=0)):
    pipeline = compose.Renamer({0: "x", 1: "y"}) | model
    print(model, evaluate.progressive_val_score(generate_stream(), pipeline, metrics.Accuracy()))
