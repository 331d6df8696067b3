"""Replaying a step, or a part of it, from a CUDA graph."""

import warnings
from collections.abc import Callable

import torch

from fastcrop.training.recipe import Batch
from fastcrop.training.runtime.devices import current

_WARM_UP_STEPS = 3
# The graph keeps its memory, so validation and an epoch's short last batch need their own beside it.
_LARGEST_MEMORY_SHARE = 1 / 3


class GraphedStep:
    """Runs `step` a few times, then captures and replays it. Every call must bring the same shapes."""

    def __init__(
        self,
        step: Callable[[list[Batch]], Batch],
        name: str,
        device: torch.device,
        say: Callable[[str], None],
    ) -> None:
        self._step, self._name, self._device, self._say = step, name, device, say
        self._stream = torch.cuda.Stream(device)
        self._calls = 0
        self._usual_warnings: set[str] = set()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, passes: list[Batch]) -> Batch:
        self._calls += 1
        with current(self._device):
            if self.graph is not None:
                return self._replay(self.graph, passes)
            return self._warm_up(passes) if self._calls <= _WARM_UP_STEPS else self._step(passes)

    def _warm_up(self, passes: list[Batch]) -> Batch:
        """A real step, on the stream of the capture, so that nothing is left to set up inside it."""
        last = self._calls == _WARM_UP_STEPS
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            metrics, waits = self._watched_step(passes, report_waits=last)
        torch.cuda.synchronize()
        if last:
            share = torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1]
            if waits:
                self._say(f"No CUDA graph: part of {self._name} waits for the host.")
            elif share > _LARGEST_MEMORY_SHARE:
                self._say(f"No CUDA graph: a step takes {share:.0%} of the GPU's memory.")
            else:
                self._capture(passes)
        return {name: metric.clone() for name, metric in metrics.items()}

    def _watched_step(self, passes: list[Batch], *, report_waits: bool) -> tuple[Batch, bool]:
        """Also whether it waited for the host, as a fallback may. A failed capture cannot be undone.

        PyTorch reports a wait as a warning, so one that no earlier step gave is taken for that.
        """
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn" if report_waits else "default")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                metrics = self._step(passes)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        new = {str(w.message): w for w in caught if str(w.message) not in self._usual_warnings}
        self._usual_warnings.update(new)
        if not report_waits:
            for warning in new.values():
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        return metrics, bool(new)

    def _capture(self, passes: list[Batch]) -> None:
        """Records the step without running it."""
        self._inputs = [{name: tensor.clone() for name, tensor in batch.items()} for batch in passes]
        self.graph = torch.cuda.CUDAGraph()
        # "thread_local" lets the prefetching threads go on pinning memory.
        with torch.cuda.graph(self.graph, stream=self._stream, capture_error_mode="thread_local"):
            self._outputs = self._step(self._inputs)
        self._say(f"Captured {self._name} as a CUDA graph.")

    def _replay(self, graph: torch.cuda.CUDAGraph, passes: list[Batch]) -> Batch:
        for inputs, batch in zip(self._inputs, passes, strict=True):
            for name, tensor in batch.items():
                inputs[name].copy_(tensor)
        graph.replay()
        return {name: metric.clone() for name, metric in self._outputs.items()}
