"""Real projects: where each one's model is, and the smallest form of it that uses all of its Mamba code."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Project(NamedTuple):
    folder: str  # where its scripts run
    module: str
    make: Callable
    inputs: tuple = ((2, 3, 64, 64),)  # a shape, or a tensor as it is
    fused: int = 0  # the layers that `patch` takes
    stubs: tuple[str, ...] = ()  # unrelated modules that need older frameworks
    originals: tuple[str, ...] = "mamba", "causal-conv1d"  # what its authors install, unless it carries them


SMALL = {"depths": [1, 1, 1, 1], "dims": [16, 32, 64, 128]}
VIM = {"img_size": 32, "patch_size": 8, "depth": 2, "embed_dim": 16}
FUSED_NORM = {"rms_norm": True, "fused_add_norm": True, "residual_in_fp32": True}
DIRECTIONS = [["h", "v_flip", "w2", "w7_flip"]] * 4
TIME_STEPS = torch.tensor([3.0, 7.0])


def u_mamba(module):
    layers = {"conv_op": nn.Conv2d, "norm_op": nn.InstanceNorm2d, "nonlin": nn.LeakyReLU}
    return module.UMambaBot(
        3,
        3,
        [8, 16, 16],
        kernel_sizes=[[3, 3]] * 3,
        strides=[[1, 1], [2, 2], [2, 2]],
        n_conv_per_stage=1,
        num_classes=2,
        n_conv_per_stage_decoder=1,
        norm_op_kwargs={},
        nonlin_kwargs={},
        **layers,
    )


def plain_mamba(module):
    zoo = module.PlainMamba.arch_zoo
    zoo["small"] = zoo["L1"] | {"embed_dims": 32, "num_layers": 2}
    return module.PlainMamba(img_size=64, arch="small")


def mamba_yolo(module):
    config = module.__file__.replace("nn/tasks.py", "cfg/models/mamba-yolo/Mamba-YOLO-T.yaml")
    return module.DetectionModel(config, verbose=False)


PROJECTS = {
    "VMamba v0": Project(
        "VMamba/classification/models", "vmamba", lambda m: m.VSSM(**SMALL, forward_type="v0"), fused=4
    ),
    "VMamba v05": Project(
        "VMamba/classification/models",
        "vmamba",
        lambda m: m.VSSM(**SMALL, ssm_d_state=1, forward_type="v05_noz", norm_layer="ln2d"),
        fused=4,
    ),
    "VM-UNet": Project(
        "VM-UNet",
        "models.vmunet.vmamba",
        lambda m: m.VSSM(**SMALL, depths_decoder=[1] * 4, dims_decoder=[128, 64, 32, 16], num_classes=2),
        fused=8,
    ),
    "MambaIR": Project(
        "MambaIR",
        "basicsr.archs.mambair_arch",
        lambda m: m.MambaIR(embed_dim=60, depths=(1,)),
        ((1, 3, 12, 20),),
        1,
    ),
    "Mamba-YOLO": Project("Mamba-YOLO", "ultralytics.nn.tasks", mamba_yolo, fused=10),
    "Swin-UMamba": Project(
        "Swin-UMamba/swin_umamba", "nnunetv2.nets.SwinUMamba", lambda m: m.VSSMEncoder(**SMALL), fused=4
    ),
    "Mamba-UNet": Project(
        "Mamba-UNet/code", "networks.mamba_sys", lambda m: m.VSSM(in_chans=3, **SMALL), fused=7
    ),
    "ChangeMamba": Project(
        "ChangeMamba",
        "changedetection.models.vmamba",
        lambda m: m.VSSM(**SMALL, ssm_d_state=1, forward_type="v3noz"),
        fused=4,
    ),
    "MambaVision": Project(
        "MambaVision",
        "mambavision.models.mamba_vision",
        lambda m: m.MambaVision(8, 8, [1, 1, 2, 2], [8, 8, 4, 2], 2, [1, 1, 2, 2]),
    ),
    "GroupMamba": Project(
        "GroupMamba/classification",
        "models.groupmamba",
        lambda m: m.GroupMamba(stem_hidden_dim=8, embed_dims=[32, 64], depths=[1, 1], num_stages=2),
    ),
    "EfficientVMamba": Project(
        "EfficientVMamba/classification", "models.vmamba_efficient", lambda m: m.EfficientVSSM(**SMALL)
    ),
    "MSVMamba": Project(
        "MSVMamba/classification",
        "models.vmamba",
        lambda m: m.VSSM(
            **SMALL, ssm_d_state=1, sscore_type="multiscale_4scan_12", ms_stage=[0, 1, 2, 3], ms_split=[1, 3]
        ),
    ),
    "MobileMamba": Project(
        "MobileMamba",
        "model.mobilemamba.mobilemamba",
        lambda m: m.MobileMamba(embed_dim=[64, 64, 64], depth=[1, 1, 1]),
        ((2, 3, 128, 128),),
        stubs=("model.cls_factory",),
    ),
    "U-Mamba": Project("U-Mamba/umamba", "nnunetv2.nets.UMambaBot_2d", u_mamba, ((2, 3, 24, 24),)),
    "LightM-UNet": Project(
        "LightM-UNet/lightm-unet",
        "nnunetv2.nets.LightMUNet",
        lambda m: m.LightMUNet(2, blocks_down=(1, 1), blocks_up=(1,)),
        ((2, 1, 8, 8),),
    ),
    "UltraLight-VM-UNet": Project(
        "UltraLight-VM-UNet", "models.UltraLight_VM_UNet", lambda m: m.UltraLight_VM_UNet()
    ),
    "Vim": Project("Vim/vim", "models_mamba", lambda m: m.VisionMamba(**VIM, stride=8), ((2, 3, 32, 32),)),
    "VideoMamba": Project(
        "VideoMamba/videomamba/video_sm/models",
        "videomamba",
        lambda m: m.VisionMamba(**VIM, num_frames=2),
        ((2, 3, 2, 32, 32),),
    ),
    "SegMamba": Project(
        "SegMamba",
        "model_segmamba.segmamba",
        lambda m: m.SegMamba(depths=[1] * 4, feat_size=[48, 8, 8, 8], hidden_size=8),
        ((1, 1, 32, 32, 32),),
    ),
    "LocalVim": Project(
        "LocalMamba/classification",
        "lib.models.local_vim",
        lambda m: m.VisionMamba(**VIM, **FUSED_NORM, final_pool_type="mean", directions=DIRECTIONS),
        ((2, 3, 32, 32),),
    ),
    "LocalVMamba": Project(
        "LocalMamba/classification",
        "lib.models.local_vmamba",
        lambda m: m.VSSM(**SMALL, directions=DIRECTIONS),
    ),
    "zigma": Project(
        "zigma",
        "model_zigma",
        lambda m: m.ZigMa(3, 16, 2, 6, scan_type="zigzagN8", device="cpu", use_pe=2),
        ((2, 3, 6, 6), TIME_STEPS),
    ),
    "PlainMamba": Project("PlainMamba", "mmcls.models.backbones", plain_mamba),
    "Sigma": Project(
        "Sigma",
        "models.encoders.dual_vmamba",
        lambda m: m.RGBXTransformer(depths=[1] * 4, dims=16, mlp_ratio=0.0),
        ((1, 3, 32, 32),) * 2,
        fused=4,
    ),
    "Spatial-Mamba": Project(
        "Spatial-Mamba/classification", "models.spatialmamba", lambda m: m.SpatialMamba(64, **SMALL)
    ),
    "MambaMIL": Project(
        "MambaMIL", "models.MambaMIL", lambda m: m.MambaMIL(8, 2, 0.0, "relu", layer=1), ((1, 23, 8),)
    ),
    "Mamba-Reg": Project(
        "Mamba-Reg",
        "models_mamba",
        lambda m: m.VisionMamba(**VIM, **FUSED_NORM, num_cls_tokens=2),
        ((2, 3, 32, 32),),
    ),
    "DiS": Project(
        "DiS",
        "models_dis",
        lambda m: m.DisModel(8, 2, 16, depth=3, rms_norm=False),
        ((2, 3, 8, 8), TIME_STEPS),
    ),
    "MambaHSI": Project("MambaHSI", "model.MambaHSI", lambda m: m.MambaHSI(8, 16), ((1, 8, 8, 8),)),
    "ARM": Project(
        "ARM/Finetuning",
        "models_mamba",
        lambda m: m.ARM(
            **VIM,
            **FUSED_NORM,
            stride=8,
            bimamba_type="v3",
            if_abs_pos_embed=True,
            if_cls_token=True,
            use_middle_cls_token=True,
        ),
        ((2, 3, 32, 32),),
        originals=("VideoMamba/mamba", "VideoMamba/causal-conv1d"),
    ),
}
