"""Conditional DETR's decoder (Meng et al., 2021), with a prior on its cross-attention."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop import biased_attention
from fastcrop.ops.autocast import without_autocast


def sine_code(points: Tensor, width: int) -> Tensor:
    """(..., 2) points (x, y) in [0, 1] become (..., width): y's sines and cosines, interleaved, then x's."""
    frequencies = 10000 ** -(torch.arange(width // 4, device=points.device) / (width // 4))
    angles = 2 * math.pi * points.flip(-1)[..., None].float() * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3).to(points.dtype)


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Decoder(nn.Module):
    def __init__(
        self,
        *,
        width: int,
        heads: int,
        layers: int,
        feedforward: int,
        queries: int,
        dropout: float,
        backend: str | None,
    ) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, width))
        self.reference = mlp(width, width, 2)
        self.spatial_scale = mlp(width, width, width) if layers > 1 else None
        # No layer changes the memory, so all their keys and values come from one product.
        self.keys_and_values = nn.Linear(width, layers * 2 * width)
        self.spatial_keys = nn.Linear(width, layers * width)
        self.layers = nn.ModuleList(
            _Layer(width, heads, feedforward, dropout, backend, first=index == 0) for index in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                stacked = module in (self.keys_and_values, self.spatial_keys)
                for matrix in module.weight.detach().split(width if stacked else module.out_features):
                    nn.init.xavier_uniform_(matrix)

    def forward(self, memory: Tensor, prior: Tensor | None) -> tuple[Tensor, Tensor]:
        """Attend to a (batch, rows, columns, width) map under a (batch, rows, columns) prior.

        Returns each layer's output, (layers, batch, queries, width), and the logits of the queries'
        reference points, (queries, 2).
        """
        batch, rows, columns, width = memory.shape
        with without_autocast(memory.device):  # bfloat16 would move a point by up to 1/256 of the image
            reference = self.reference(self.queries)
        code = sine_code(reference.sigmoid(), width)
        key_code = sine_code(cell_positions(rows, columns, memory.device), width).to(code.dtype)
        spatial_keys = self.spatial_keys(key_code).split(width, dim=-1)
        projected = self.keys_and_values(memory.flatten(1, 2)).split(width, dim=-1)
        prior = None if prior is None else prior.flatten(1)

        state, states = self.queries.new_zeros(batch, *self.queries.shape), []
        for index, layer in enumerate(self.layers):
            spatial = code * self.spatial_scale(state) if index and self.spatial_scale else code
            keys, values = projected[2 * index : 2 * index + 2]
            state = layer(state, self.queries, spatial, keys, spatial_keys[index], values, prior)
            states.append(state)
        return self.norm(torch.stack(states)), reference


def cell_positions(rows: int, columns: int, device: torch.device) -> Tensor:
    y, x = (torch.arange(1, cells + 1, device=device) / (cells + 1e-6) for cells in (rows, columns))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1)


class _Layer(nn.Module):
    def __init__(
        self, width: int, heads: int, feedforward: int, dropout: float, backend: str | None, *, first: bool
    ) -> None:
        super().__init__()
        self.heads, self.dropout, self.backend = heads, dropout, backend

        def projection() -> nn.Linear:
            return nn.Linear(width, width)

        self.self_query, self.self_query_embedding = projection(), projection()
        self.self_key, self.self_key_embedding = projection(), projection()
        self.self_value, self.self_out = projection(), projection()
        self.cross_query, self.cross_query_spatial, self.cross_out = projection(), projection(), projection()
        self.cross_query_embedding = projection() if first else None
        self.expand, self.contract = nn.Linear(width, feedforward), nn.Linear(feedforward, width)
        self.self_norm, self.cross_norm, self.feedforward_norm = (nn.LayerNorm(width) for _ in range(3))
        nn.init.zeros_(self.self_out.bias)
        nn.init.zeros_(self.cross_out.bias)

    def forward(
        self,
        state: Tensor,
        embedding: Tensor,
        spatial: Tensor,
        keys: Tensor,
        spatial_keys: Tensor,
        values: Tensor,
        prior: Tensor | None,
    ) -> Tensor:
        q = self.self_query(state) + self.self_query_embedding(embedding)
        k = self.self_key(state) + self.self_key_embedding(embedding)
        attended = self._attend(self._split(q), self._split(k), self._split(self.self_value(state)), None)
        state = self.self_norm(state + self._drop(self.self_out(attended)))

        q = self.cross_query(state)
        if self.cross_query_embedding is not None:  # the first layer's state says nothing about position
            q, keys = q + self.cross_query_embedding(embedding), keys + spatial_keys
        q, k = self._join(q, self.cross_query_spatial(spatial)), self._join(keys, spatial_keys)
        attended = self._attend(q, k, self._split(values), prior)
        state = self.cross_norm(state + self._drop(self.cross_out(attended)))

        hidden = self._drop(self.expand(state).relu())
        return self.feedforward_norm(state + self._drop(self.contract(hidden)))

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))

    def _join(self, content: Tensor, spatial: Tensor) -> Tensor:
        """Each head gets a content half and a spatial half."""
        return torch.cat([self._split(content), self._split(spatial.expand_as(content))], dim=-1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, prior: Tensor | None) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        dropout = self.dropout if self.training else 0.0
        attended = biased_attention(q, k, v, prior, dropout_p=dropout, backend=self.backend)
        return attended.transpose(1, 2).flatten(2)

    def _drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout, self.training)
