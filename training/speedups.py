"""The optimisations that make a step faster. Each can be turned off, to see what it contributes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Speedups:
    cache: bool = True  # off, every batch decodes its photographs again
    prefetch: bool | None = None  # None: on a GPU. On a CPU its threads take the step's own cores
    fused_optimizer: bool = True  # off, the host waits for every step, and there is no CUDA graph
    bf16: bool = True  # on a GPU that has it
    compile: bool | None = None  # None: on a GPU, for a long run, and only if it works
    cuda_graph: bool = True  # on a GPU
