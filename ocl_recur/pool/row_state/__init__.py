"""The state of the per-row kernels: its declaration, its view in a kernel, and the part that all experts share."""
