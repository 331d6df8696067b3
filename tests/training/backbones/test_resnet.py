import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from fastcrop.training.backbones import winograd
from fastcrop.training.backbones.pretrained import pretrained_resnet
from fastcrop.training.backbones.resnet import ResNet18
from tests.numerics import TOLERANCE, assert_all_close


@pytest.mark.parametrize("size", [(1, 1), (7, 7), (8, 13), (14, 6)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_winograd_convolution_and_its_gradients(size, layout, monkeypatch):
    monkeypatch.setattr(winograd, "_PART", 300)
    inputs = torch.randn(3, 5, *size).to(memory_format=layout), torch.randn(6, 5, 3, 3), torch.randn(6)
    gradient = torch.randn(3, 6, *size)

    def results(convolve, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        output = convolve(*leaves)
        return dict(enumerate([output, *torch.autograd.grad(output, leaves, gradient.to(dtype))]))

    expected = results(lambda *leaves: F.conv2d(*leaves, padding=1), torch.float64)
    assert_all_close(
        results(winograd.winograd_convolution, torch.float32), expected, TOLERANCE[torch.float32]
    )


def test_it_starts_from_timm_or_torchvision_files(tmp_path):
    source = ResNet18().state_dict()
    assert {"conv1.weight", "layer4.0.downsample.1.running_var", "layer1.1.bn2.bias"} < source.keys()
    state = source | {"fc.weight": torch.ones(1000, 512)}
    save_file(state, tmp_path / "timm.safetensors")
    torch.save({name: t for name, t in state.items() if "num_batches" not in name}, tmp_path / "vision.pth")
    for path in list(tmp_path.iterdir()):
        torch.testing.assert_close(pretrained_resnet(path).state_dict(), source, rtol=0, atol=0)
        path.unlink()
