import math
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F

from fastcrop.training.aescrop.loss import crop_losses, set_losses
from fastcrop.training.aescrop.network import Detections, Predictions
from fastcrop.training.data.boxes import from_corners
from fastcrop.training.data.targets import Targets, pad_objects, pad_targets
from tests.numerics import assert_all_close


def rated(*scores):
    corners = torch.tensor([0, 0, 0.6, 0.6]) + 0.4 * torch.rand(len(scores), 4)
    return torch.cat([corners, torch.tensor(scores).view(-1, 1)], 1)


def plain_terms(box, corners):
    """L1, IoU and GIoU of one box and one crop."""
    (x, y, w, h), (left, top, right, bottom) = box, corners
    xs, ys = (x - w / 2, x + w / 2), (y - h / 2, y + h / 2)
    shared = max(0, min(xs[1], right) - max(xs[0], left)) * max(0, min(ys[1], bottom) - max(ys[0], top))
    union = w * h + (right - left) * (bottom - top) - shared
    hull = (max(xs[1], right) - min(xs[0], left)) * (max(ys[1], bottom) - min(ys[0], top))
    l1 = (
        abs(x - (left + right) / 2)
        + abs(y - (top + bottom) / 2)
        + abs(w - right + left)
        + abs(h - bottom + top)
    )
    return l1, shared / union, shared / union - (hull - union) / hull


def plain_cost(box, p, corners):
    l1, _, giou = plain_terms(box, corners)
    focal = 0.25 * (1 - p) ** 2 * -math.log(p + 1e-8) - 0.75 * p**2 * -math.log(1 - p + 1e-8)
    return l1 - 0.4 * giou + 0.4 * focal


def plain_losses(boxes, logits, crops):
    """One layer, image and query at a time, matching by trying every assignment."""
    l1 = giou = focal = count = soft = 0
    for image, rows in enumerate(rows.tolist() for rows in crops):
        good = [r for r in rows if r[4] >= 4] or [r for r in rows if r[4] == max(r[4] for r in rows)]
        count += len(good)
        for box, p in zip(boxes[:, image], logits[:, image].sigmoid(), strict=True):
            costs = [
                [plain_cost(b, q, r[:4]) for r in good] for b, q in zip(box.tolist(), p.tolist(), strict=True)
            ]
            choices = permutations(range(len(box)), len(good))
            chosen = min(choices, key=lambda choice: sum(costs[q][g] for g, q in enumerate(choice)))
            for q in range(len(box)):
                overlap, score = max(
                    ((plain_terms(box[q].tolist(), r[:4])[1], r[4]) for r in rows), default=(0, 0)
                )
                y = min(max((score - 2) / 3, 0), 0.5) if overlap >= 0.85 else 0
                if q in chosen:
                    terms = plain_terms(box[q], good[chosen.index(q)][:4])
                    l1, giou, y = l1 + terms[0], giou + 1 - terms[2], 1
                soft += 0 < y < 1
                entropy = F.binary_cross_entropy(p[q], torch.tensor(float(y)))
                focal += (0.25 * y + 0.75 * (1 - y)) * (1 - p[q] * y - (1 - p[q]) * (1 - y)) ** 2 * entropy
    assert soft >= 3
    losses = {"loss": l1 + 0.4 * giou + 0.4 * focal, "l1": l1, "giou": giou, "focal": focal}
    return {name: value / count for name, value in losses.items()}


def predictions(layers, images, queries=6):
    boxes = 0.1 + 0.8 * torch.rand(layers, images, queries, 4)
    return Predictions(boxes.requires_grad_(), torch.randn(layers, images, queries, requires_grad=True))


def with_gradients(losses, inputs):
    return losses | dict(zip(inputs._fields, torch.autograd.grad(losses["loss"], inputs), strict=True))


def test_losses_and_gradients_match_a_plain_loop():
    crops = [rated(2.75, 4.0, 1.5, 4.6, 3.9, 4.2), rated(3.1, 2.5, 3.1, 2.2), rated(), rated(4.5)]
    guess = predictions(3, 4)
    guess.boxes.data[:, 0] = from_corners(crops[0][:, :4]) + 0.02 * torch.randn(3, 6, 4)
    guess.boxes.data[:, 1, :4] = from_corners(crops[1][:, :4]) + 0.02 * torch.randn(3, 4, 4)
    actual = with_gradients(crop_losses(guess, pad_targets(crops)), guess)
    assert_all_close(actual, with_gradients(plain_losses(*guess, crops), guess), 2e-5)


def test_without_any_targets_only_the_scores_learn():
    guess = predictions(2, 2)
    result = with_gradients(crop_losses(guess, pad_targets([rated(), rated()])), guess)
    assert 0 < result["loss"] < math.inf
    assert result["logits"].gt(0).all()
    assert result["boxes"].eq(0).all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("field", Predictions._fields)
def test_a_prediction_that_is_not_finite_shows_in_the_loss_and_raises_nothing(field, value):
    guess = predictions(2, 2)
    getattr(guess, field).data[1, 0, 3] = value
    assert not crop_losses(guess, pad_targets([rated(4.5, 4.0), rated(3.0)]))["loss"].isfinite()


def test_detection_matches_by_class_and_labels_only_that_class():
    corners = torch.tensor([0.2, 0.2, 0.6, 0.8])
    objects = pad_objects([torch.stack([F.pad(corners, (0, 1), value=c) for c in (2, 1)]), rated()])
    logits = torch.randn(1, 2, 3, 4)
    logits[0, 0, 0, 1] = logits[0, 0, 2, 2] = 5  # the boxes are all alike, so the classes decide
    losses = set_losses(Detections(from_corners(corners).expand(1, 2, 3, 4), logits), objects)
    p = logits.sigmoid()
    focal = torch.where(logits == 5, -0.25 * (1 - p) ** 2 * p.log(), -0.75 * p**2 * (1 - p).log()).sum() / 2
    expected = {"loss": 0.4 * focal.item(), "l1": 0, "giou": 0, "focal": focal.item()}
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(expected, abs=1e-6)


def test_a_batch_without_objects_still_lowers_every_score():
    guess = Detections(predictions(2, 2).boxes, torch.randn(2, 2, 6, 3, requires_grad=True))
    result = with_gradients(set_losses(guess, pad_objects([rated(), rated()])), guess)
    assert 0 < result["loss"] < math.inf
    assert result["logits"].gt(0).all()
    assert result["boxes"].eq(0).all()


def test_the_loss_reads_nothing_on_the_host():
    """Meta tensors hold no values, so any read raises."""
    guess = Predictions(*(tensor.to("meta") for tensor in predictions(2, 2)))
    targets = Targets(*(tensor.to("meta") for tensor in pad_targets([rated(4.5, 4.0), rated(3.0)])))
    assert with_gradients(crop_losses(guess, targets), guess)["boxes"].shape == guess.boxes.shape
