import math

import pytest
import torch
import torch.nn.functional as F

from fastcrop.training import create_model
from fastcrop.training.aescrop.network import Detections, Predictions
from tests.golden import fill
from tests.numerics import assert_all_close, relative_error
from tests.training.samples import TINY_AESCROP


def filled(name, **options):
    """The initial weights hide mistakes: the box head, for one, starts at zero."""
    model = create_model(name, **options)
    model.load_state_dict(fill.state_dict({key: value.shape for key, value in model.state_dict().items()}))
    return model.eval()


def plain_code(x, y, width):
    def part(u):
        angles = [2 * math.pi * u / 10000 ** (2 * (j // 2) / (width // 2)) for j in range(width // 2)]
        return [math.cos(angle) if j % 2 else math.sin(angle) for j, angle in enumerate(angles)]

    return torch.tensor(part(y) + part(x))


def plain_attention(queries, keys, values, heads, bias=0):
    """`queries` and `keys` are lists of parts, which are split into heads and then joined."""
    outputs = []
    for head in range(heads):
        q, k = (torch.cat([part.chunk(heads, 1)[head] for part in parts], 1) for parts in (queries, keys))
        outputs.append((q @ k.T / math.sqrt(q.shape[1]) + bias).softmax(1) @ values.chunk(heads, 1)[head])
    return torch.cat(outputs, 1)


def plain_aescrop(model, image, prior):
    """Conditional DETR for one image, a layer and a head at a time."""
    decoder, width, heads = model.decoder, model.config.width, model.config.heads
    memory = model.to_memory(model.backbone.forward_features(image[None]))[0]
    rows, columns = memory.shape[:2]
    cells = [
        ((c + 1) / (columns + 1e-6), (r + 1) / (rows + 1e-6)) for r in range(rows) for c in range(columns)
    ]
    key_code = torch.stack([plain_code(x, y, width) for x, y in cells])
    q, points = decoder.queries, decoder.reference(decoder.queries).sigmoid()
    code = torch.stack([plain_code(x, y, width) for x, y in points.tolist()])
    t, boxes, logits = torch.zeros_like(q), [], []
    for i, layer in enumerate(decoder.layers):
        spatial = code * decoder.spatial_scale(t) if i else code
        query = layer.self_query(t) + layer.self_query_embedding(q)
        key = layer.self_key(t) + layer.self_key_embedding(q)
        t = layer.self_norm(t + layer.self_out(plain_attention([query], [key], layer.self_value(t), heads)))
        key, value = decoder.keys_and_values(memory.flatten(0, 1)).split(2 * width, 1)[i].chunk(2, 1)
        query, position = layer.cross_query(t), decoder.spatial_keys(key_code).split(width, 1)[i]
        if i == 0:
            query, key = query + layer.cross_query_embedding(q), key + position
        queries = [query, layer.cross_query_spatial(spatial)]
        attended = plain_attention(queries, [key, position], value, heads, prior.flatten().log())
        t = layer.cross_norm(t + layer.cross_out(attended))
        t = layer.feedforward_norm(t + layer.contract(layer.expand(t).relu()))
        box = model.box_head(decoder.norm(t))
        boxes.append(torch.cat([box[:, :2] + points.logit(), box[:, 2:]], 1).sigmoid())
        logits.append(model.score_head(decoder.norm(t))[:, 0])
    return {"boxes": torch.stack(boxes), "logits": torch.stack(logits)}


@torch.no_grad()
def test_matches_a_plain_decoder():
    model = filled("aescrop", **TINY_AESCROP | {"width": 16, "layers": 3})
    images, saliency = torch.randn(2, 3, 16, 24), torch.rand(2, 1, 4, 6)
    saliency[:, :, :2, :2] = 0
    boxes, logits = model(images, saliency)
    for i in range(2):
        expected = plain_aescrop(model, images[i], F.avg_pool2d(saliency[i], 2))
        assert_all_close({"boxes": boxes[:, i], "logits": logits[:, i]}, expected, 2e-5)


def test_default_is_the_papers_model():
    with torch.device("meta"):
        model = create_model("aescrop")
        boxes, logits = model(torch.empty(2, 3, 512, 512))
    assert (boxes.shape, logits.shape) == ((6, 2, 90, 4), (6, 2, 90))
    assert model.classifier.classifier.head.weight.shape == (9, 768)


def test_initial_crops_are_half_size_at_the_reference_points_and_score_low():
    model = create_model("aescrop", **TINY_AESCROP | {"prior": "none"})
    boxes, _ = model(torch.randn(1, 3, 16, 16))
    points = model.decoder.reference(model.decoder.queries).sigmoid()
    torch.testing.assert_close(boxes, F.pad(points, (0, 2), value=0.5).expand_as(boxes))
    assert model.score_head.bias.sigmoid().item() == pytest.approx(0.01)


def test_all_weights_learn_but_the_classifier_stays_frozen():
    model = filled("aescrop", **TINY_AESCROP | {"prior": "mcab"}).train()
    assert not any(module.training for module in model.classifier.modules())
    sum(output.sum() for output in model(torch.randn(2, 3, 16, 16))).backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == name.startswith("classifier."), name


def unit(x):
    return (x - x.min()) / (x.max() - x.min()) if x.max() > x.min() else torch.zeros_like(x)


def grad_cam_prior(classifier, image, grid, top_class):
    features = classifier.forward_features(image[None]).detach().requires_grad_()
    logits = classifier.classifier.head(features.mean((1, 2)))[0]
    mixture = 0
    for logit, probability in zip(logits, logits.softmax(0), strict=True):
        (gradient,) = torch.autograd.grad(logit, features, retain_graph=True)
        cam = (gradient.mean((1, 2), keepdim=True) * features).sum(-1).relu()
        share = float(logit == logits.max()) if top_class else probability
        mixture = mixture + share * unit(F.interpolate(cam[None], image.shape[1:], mode="bilinear"))
    return F.adaptive_avg_pool2d(unit(mixture), grid)[0, 0]


@pytest.mark.parametrize(("size", "grid"), [((32, 32), (4, 4)), ((37, 50), (5, 7)), ((40, 8), (3, 2))])
@pytest.mark.parametrize("prior", ["mcab", "mcab-top"])
def test_mcab_matches_grad_cam_by_autograd(prior, size, grid):
    model, images = filled("aescrop", **TINY_AESCROP | {"prior": prior}), torch.randn(3, 3, *size)
    expected = torch.stack([grad_cam_prior(model.classifier, i, grid, prior == "mcab-top") for i in images])
    assert expected.std() > 0.05
    assert relative_error(model.attention_prior(images, None, grid), expected) < 2e-5


@pytest.mark.parametrize("level", [0.0, 0.37])
@pytest.mark.parametrize("prior", ["mcab", "saliency"])
def test_flat_map_means_no_preference(prior, level):
    model, unbiased = (filled("aescrop", **TINY_AESCROP | {"prior": kind}) for kind in (prior, "none"))
    images, saliency = torch.randn(2, 3, 37, 24), torch.full((2, 1, 20, 12), level)
    if prior == "mcab":
        saliency = None
        model.classifier.classifier.norm.weight.zero_()
        model.classifier.classifier.norm.bias.fill_(level)
    torch.testing.assert_close(model(images, saliency), unbiased(images))


def test_boxes_keep_float32_precision_under_autocast():
    model = filled("aescrop", **TINY_AESCROP | {"prior": "mcab"})
    model.box_head[-1].weight.data.zero_()  # leaves only what must not pass through bfloat16
    images = torch.randn(2, 3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        boxes, logits = model(images)
    assert logits.dtype == torch.float32
    assert torch.equal(boxes, model(images).boxes)


def test_traces_without_a_graph_break():
    model, images = filled("aescrop", **TINY_AESCROP | {"prior": "mcab"}), torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


def test_ranked_crops_are_the_last_layers_sorted_and_clipped():
    last = torch.tensor([[[0.5, 0.5, 0.5, 0.5], [0.75, 0.25, 1.0, 1.0]]])
    logits = torch.tensor([[[9.0, 0.0]], [[-30.0, 0.0]]])
    corners, scores = Predictions(torch.stack([last * 0, last]), logits).ranked()
    assert corners.tolist() == [[[0.25, 0, 1, 0.75], [0.25, 0.25, 0.75, 0.75]]]
    assert scores[0].tolist() == pytest.approx([0.5, 0])


def test_ranked_detections_pair_each_box_with_its_likely_classes():
    boxes = torch.tensor([[[[0.5, 0.5, 0.5, 0.5], [0.75, 0.25, 1.0, 1.0]]]])
    corners, _, classes = Detections(boxes, torch.tensor([[[[0.0, 1.0, 3.0], [4.0, -1.0, 2.0]]]])).ranked(3)
    assert corners.tolist() == [[[0.25, 0, 1, 0.75], [0.25, 0.25, 0.75, 0.75], [0.25, 0, 1, 0.75]]]
    assert classes.tolist() == [[0, 2, 2]]


def test_saliency_must_be_given_exactly_when_it_is_the_prior():
    images = torch.randn(1, 3, 16, 16)
    with pytest.raises(ValueError, match="saliency is needed"):
        create_model("aescrop", **TINY_AESCROP)(images)
    with pytest.raises(ValueError, match="prior is 'none'"):
        create_model("aescrop", **TINY_AESCROP | {"prior": "none"})(images, torch.rand(1, 1, 2, 2))


@pytest.mark.parametrize(
    ("name", "value"), [("prior", "x"), ("backbone", "x"), ("heads", 3), ("queries", 0), ("depth", 1)]
)
def test_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        create_model("aescrop", **{name: value})
