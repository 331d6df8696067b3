"""Multi-head attention with a prior on the keys, as a layer."""

import torch
from torch import Tensor, nn

from fastcrop.ops.attention import biased_attention
from fastcrop.ops.attention.operator import check_dropout
from fastcrop.ops.backends import check_backend
from fastcrop.ops.checks import check_tensor


class BiasedCrossAttention(nn.Module):
    """Project, attend with `fastcrop.biased_attention`, merge the heads and project again.

    Args:
        embed_dim: width of the queries and of the output.
        num_heads: number of heads.
        key_dim: width of the keys; `embed_dim` by default.
        value_dim: width of the values; `key_dim` by default.
        head_dim: a head's size for queries and keys; `embed_dim / num_heads` by default.
        value_head_dim: a head's size for values; `head_dim` by default.
        dropout: the chance of dropping each attention weight, in training only.
        bias: whether the four projections have biases.
        backend: passed to `fastcrop.biased_attention`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        key_dim: int | None = None,
        value_dim: int | None = None,
        head_dim: int | None = None,
        value_head_dim: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_sizes(
            embed_dim=embed_dim,
            num_heads=num_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            head_dim=head_dim,
            value_head_dim=value_head_dim,
        )
        if head_dim is None and embed_dim % num_heads:
            raise ValueError(f"num_heads ({num_heads}) must divide embed_dim ({embed_dim}), or give head_dim")
        check_dropout("dropout", dropout)
        check_backend(backend)
        self.num_heads, self.dropout, self.backend = num_heads, dropout, backend

        key_dim = key_dim or embed_dim
        head_dim = head_dim or embed_dim // num_heads
        qk_width, v_width = num_heads * head_dim, num_heads * (value_head_dim or head_dim)
        self.q_proj = nn.Linear(embed_dim, qk_width, bias, device, dtype)
        self.k_proj = nn.Linear(key_dim, qk_width, bias, device, dtype)
        self.v_proj = nn.Linear(value_dim or key_dim, v_width, bias, device, dtype)
        self.out_proj = nn.Linear(v_width, embed_dim, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for projection in self.q_proj, self.k_proj, self.v_proj, self.out_proj:
            nn.init.xavier_uniform_(projection.weight)
            if projection.bias is not None:
                nn.init.zeros_(projection.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None = None,
        prior: Tensor | None = None,
        *,
        log_prior: Tensor | None = None,
    ) -> Tensor:
        """Attend from `query` to `key`; returns (batch, queries, embed_dim).

        Args:
            query: (batch, queries, embed_dim).
            key: (batch, keys, key_dim).
            value: (batch, keys, value_dim); `key` by default.
            prior: (batch, keys), or 4-D and broadcast to (batch, heads, queries, keys).
            log_prior: the prior's logarithm, in its place.
        """
        value = key if value is None else value
        check_tensor("query", query, ("batch", "queries", self.q_proj.in_features))
        batch, device = query.shape[0], query.device
        check_tensor("key", key, (batch, "keys", self.k_proj.in_features), device=device)
        check_tensor("value", value, (batch, key.shape[1], self.v_proj.in_features), device=device)
        q, k, v = (
            projected.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for projected in (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        dropout_p = self.dropout if self.training else 0.0
        out = biased_attention(q, k, v, prior, log_prior=log_prior, dropout_p=dropout_p, backend=self.backend)
        return self.out_proj(out.transpose(1, 2).flatten(2))

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, dropout={self.dropout}, backend={self.backend!r}"


def _check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
