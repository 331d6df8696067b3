"""ResNet-18 of He et al. (2016) without its classifier, with torchvision's parameter names."""

from collections import OrderedDict
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fastcrop.training.backbones.batch_norm import BatchNorm2d
from fastcrop.training.backbones.winograd import Conv3x3


class ResNet18(nn.Sequential):
    """Normalised images, (batch, 3, H, W), become (batch, 512, H / 32, W / 32)."""

    channels = 512

    def __init__(self) -> None:
        super().__init__(
            OrderedDict(
                conv1=_convolution(3, 64, 7, stride=2),
                bn1=BatchNorm2d(64),
                maxpool=nn.MaxPool2d(3, stride=2, padding=1),
                relu=nn.ReLU(inplace=True),  # it commutes with the pool, and here has a quarter of the work
                layer1=nn.Sequential(_Block(64, 64), _Block(64, 64)),
                layer2=nn.Sequential(_Block(64, 128), _Block(128, 128)),
                layer3=nn.Sequential(_Block(128, 256), _Block(256, 256)),
                layer4=nn.Sequential(_Block(256, 512), _Block(512, 512)),
            )
        )


class _Block(nn.Module):
    """A block that widens also halves the map."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = _convolution(inputs, outputs, 3, stride) if stride > 1 else Conv3x3(outputs)
        self.bn1 = BatchNorm2d(outputs)
        self.conv2 = Conv3x3(outputs)
        self.bn2 = BatchNorm2d(outputs)
        shortcut = [_convolution(inputs, outputs, 1, stride), BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return branch.add_(self.downsample(x)).relu_()


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def fold_batch_norms(network: nn.Module) -> None:
    """Merge each batch norm into the convolution before it. `network` is then for evaluation only."""
    for parent in list(network.modules()):
        for (name, layer), (next_name, next_layer) in pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(next_layer, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(layer, next_layer))
                setattr(parent, next_name, nn.Identity())
