"""AesCrop's networks without fastcrop's operators. Everything else in them, and the loss, stays as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.bench.harness.swapping import swapped
from fastcrop.bench.peers import vmamba as vmamba_peer
from fastcrop.ops.assignment import assign
from fastcrop.training.aescrop import decoder, loss, network
from fastcrop.training.aescrop.prior import Grid
from fastcrop.training.backbones import VMamba


@contextmanager
def plain_operators() -> Iterator[None]:
    """SDPA, Grad-CAM by autograd, and SciPy's matching of each layer and image."""
    with (
        swapped(decoder, "biased_attention", _attention),
        swapped(network, "composition_prior", _grad_cam),
        swapped(loss, "assign", partial(assign, backend="reference")),
    ):
        yield


def use_authors_backbones(model: nn.Module, device: torch.device) -> None:
    for name, part in list(model.named_children()):
        if isinstance(part, VMamba):
            setattr(model, name, _authors_twin(part, device))


def _authors_twin(ours: VMamba, device: torch.device) -> nn.Module:
    """With the same weights, and channels first as in their `vmamba_tiny_s1l8`."""
    config = ours.config
    twin = vmamba_peer.load(device).VSSM(
        depths=config.depths,
        dims=config.width,
        drop_path_rate=config.drop_path_rate,
        ssm_d_state=config.d_state,
        ssm_ratio=config.ssm_ratio,
        ssm_conv_bias=False,
        forward_type=config.forward_type,
        mlp_ratio=config.mlp_ratio,
        norm_layer="ln2d",
        downsample_version="v3",
        patchembed_version="v2",
    )
    twin.classifier.head = ours.classifier.head
    twin.load_state_dict(ours.state_dict())

    def forward_features(images: Tensor) -> Tensor:
        features = twin.patch_embed(images)
        for layer in twin.layers:
            features = layer(features)
        return twin.classifier.norm(features).permute(0, 2, 3, 1)

    twin.forward_features = forward_features
    return twin.to(device).train(ours.training).requires_grad_(next(ours.parameters()).requires_grad)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, prior: Tensor | None, *, dropout_p: float, **_: Any
) -> Tensor:
    mask = None if prior is None else prior.log()[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p)


def _grad_cam(classifier: Any, images: Tensor, grid: Grid, **_: Any) -> Tensor:
    """One backward pass for each class, through the head alone."""
    features = classifier.forward_features(images).float().requires_grad_()
    with torch.enable_grad():
        logits = classifier.classifier.head(features.mean((1, 2)))
        gradients = [torch.autograd.grad(logit, features, retain_graph=True)[0] for logit in logits.sum(0)]
    with torch.no_grad():
        weights = torch.stack([gradient.mean((1, 2)) for gradient in gradients], dim=1)
        maps = torch.einsum("bhwk,bck->bchw", features, weights).relu().float()
        maps = _scaled(F.interpolate(maps, images.shape[2:], mode="bilinear"))
        mixture = _scaled((logits.float().softmax(1)[..., None, None] * maps).sum(1))
        return F.adaptive_avg_pool2d(mixture, grid)


def _scaled(maps: Tensor) -> Tensor:
    maps = maps - maps.amin((-2, -1), keepdim=True)
    return maps / maps.amax((-2, -1), keepdim=True).clamp(min=1e-20)
