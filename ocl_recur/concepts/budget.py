"""Allocation of a memory budget: a limit on the total row count of several replay buffers."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.state import Stateful

# A window of the latest rows cannot be resized, so its capacity is at most budget // this value.
WINDOW_BUDGET_DIVISOR = 4
CONTAINER_TYPES = (Stateful, dict, list, tuple, set, deque)


def find_buffers(component: Stateful) -> list[ReplayBuffer]:
    """Return every replay buffer reachable from the attributes of `component`, so that methods need not list theirs."""
    buffers, visited_ids, stack = [], set(), list[Any]([component])
    while stack:
        if id(node := stack.pop()) in visited_ids:
            continue
        visited_ids.add(id(node))
        if isinstance(node, ReplayBuffer):
            buffers.append(node)
        else:
            container = vars(node) if isinstance(node, Stateful) else node
            children = container.values() if isinstance(container, dict) else container
            stack += [child for child in children if isinstance(child, CONTAINER_TYPES)]
    return buffers


def allocate_budget(component: Stateful, budget: int) -> None:
    """Divide `budget` rows, minus the fixed-size buffers' capacity, equally among `component`'s budgeted buffers."""
    buffers = find_buffers(component)
    fixed_capacity = sum(buffer.capacity for buffer in buffers if not buffer.is_budgeted)
    budgeted_buffers = [buffer for buffer in buffers if buffer.is_budgeted]
    distribute_capacity(budgeted_buffers, budget - fixed_capacity, np.ones(len(budgeted_buffers)))


def distribute_capacity(buffers: Sequence[ReplayBuffer], total_capacity: int, weights: np.ndarray) -> None:
    """Resize `buffers` to parts of `total_capacity` proportional to `weights`, rounded down but at least one row."""
    for buffer, capacity in zip(buffers, total_capacity * weights / weights.sum(), strict=True):
        buffer.resize(max(int(capacity), 1))
