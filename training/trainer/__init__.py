"""The trainer that every recipe shares: its loop, step, options and output folder."""

from fastcrop.training.trainer.loop import Trainer

__all__ = ["Trainer"]
