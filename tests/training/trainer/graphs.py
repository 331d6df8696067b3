"""A stand-in for CUDA graphs, on the CPU."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastcrop.training.trainer import cuda_graph


class Recording(TorchDispatchMode):
    """A CUDA graph for the CPU: the same operators on the same memory, with every Python number frozen."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        masked = "index" in operator.__name__ and any(
            getattr(leaf, "dtype", None) == torch.bool for leaf in tree_leaves(args[1:2])
        )
        sized_by_values = torch.Tag.dynamic_output_shape in operator.tags and "index" not in operator.__name__
        assert not any([masked, sized_by_values, torch.Tag.data_dependent_output in operator.tags]), operator
        assert operator is not torch.ops.aten.lift_fresh.default, "a tensor was made from a list"
        result = operator(*args, **kwargs or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            if operator.namespace != "profiler":
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)


def graphed_on_the_cpu(run, monkeypatch, memory=0):
    @contextmanager
    def capture(graph, **_):
        gradients = [p.grad for p in run.learner.parameters if p.grad is not None]
        before = [(tensor, tensor.clone()) for tensor in (*run.learner.state().values(), *gradients)]
        with graph:
            yield
        for tensor, earlier in before:  # a real capture runs nothing
            tensor.copy_(earlier)

    stream = SimpleNamespace(wait_stream=lambda other: None)
    cuda = SimpleNamespace(
        CUDAGraph=Recording,
        graph=capture,
        Stream=lambda device: stream,
        stream=nullcontext,
        max_memory_allocated=lambda: memory,
        mem_get_info=lambda: (0, 100),
        set_sync_debug_mode=lambda mode: None,
        **dict.fromkeys(["current_stream", "synchronize", "get_sync_debug_mode"], lambda: None),
    )
    monkeypatch.setattr(cuda_graph, "torch", SimpleNamespace(cuda=cuda))
    run.step.use_graphs()
    return run
