"""CapyMOA's experience replay, test-then-train. It needs Java and pandas 2, so it runs in a separate environment.

    python benchmarks/capymoa_replay.py ROWS.npz

It prints the CPU seconds and the accuracy, first one row at a time and then in batches.
"""

import sys
import time

import numpy as np
import torch
from capymoa.classifier import Finetune
from capymoa.ocl.strategy import ExperienceReplay
from capymoa.stream import NumpyStream
from torch import nn

BATCH_SIZE, HIDDEN_SIZE, BUFFER_SIZE, LEARNING_RATE = 16, 100, 2000, 0.003

torch.set_num_threads(1)
with np.load(sys.argv[1]) as file:
    X, y = file["X"], file["y"]
schema = NumpyStream(X, y, target_type="categorical").get_schema()
if X.shape[1] < HIDDEN_SIZE:  # CapyMOA does not scale inputs, so tables get the whole stream's statistics
    X = (X - X.mean(axis=0)) / X.std(axis=0)
X, y = torch.tensor(X, dtype=torch.float32), torch.tensor(y)
for batch_size in (1, BATCH_SIZE):
    network = nn.Sequential(nn.Linear(X.shape[1], HIDDEN_SIZE), nn.ReLU(), nn.Linear(HIDDEN_SIZE, int(y.max()) + 1))
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    learner = ExperienceReplay(Finetune(schema, network, optimizer), BUFFER_SIZE)
    correct_count, start_time = 0, time.process_time()
    for rows, labels in zip(X.split(batch_size), y.split(batch_size), strict=True):
        correct_count += int((learner.batch_predict_proba(rows).argmax(dim=1) == labels).sum())
        learner.batch_train(rows, labels)
    print(time.process_time() - start_time, correct_count / len(y))
