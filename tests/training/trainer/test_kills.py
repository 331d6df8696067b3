"""Runs that really die."""

import errno
import io
import itertools
import os
import resource
import signal
import sys
from dataclasses import replace

import pytest

from fastcrop.training.trainer import loop as trainer
from tests.training.runs import SCHEDULE, Fit, LineConfig, contents, cropper, during_step, exit_codes, start
from tests.training.samples import make_gaic

EVERYTHING = replace(SCHEDULE, epochs=2, average_decay=0.9, decay="plateau", patience=0)
RECIPE = Fit(config=LineConfig(batch_norm=True, dropout=0.5))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(recipe, out, fatal_write=None, fatal_step=None):
    """Each file has two fatal moments: when half of it is written, and just after it has taken its name."""
    trainer.SAVE_EVERY_SECONDS = 0
    moments, rename = itertools.count(), os.replace

    def rename_or_die(partial, path):
        if next(moments) == fatal_write:
            os.truncate(partial, os.path.getsize(partial) // 2)
            die()
        rename(partial, path)
        if next(moments) == fatal_write:
            die()

    run = during_step(start(recipe, out, EVERYTHING), fatal_step, die)
    os.replace = rename_or_die
    run.run()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert exit_codes((train, RECIPE, out)) == [0]
    return contents(out)


# The options; the first two checkpoints; the first best epoch with its checkpoint; the last one.
@pytest.mark.parametrize("moment", [0, 1, 2, 3, 4, 5, 6, 12, 13, 14, 15, 27, 29, 30])
def test_kill_during_a_save_ends_with_the_very_same_files(expected, tmp_path, moment):
    assert exit_codes((train, RECIPE, tmp_path, moment)) == [-signal.SIGKILL]
    assert exit_codes((train, RECIPE, tmp_path)) == [0]
    assert contents(tmp_path) == expected


def test_aescrop_killed_again_and_again_ends_with_the_very_same_files(tmp_path):
    recipe = cropper(make_gaic(tmp_path / "data", train=5, val=1))
    for write, step in [(None, 2), (4, None), (None, 5)]:
        assert exit_codes((train, recipe, tmp_path / "killed", write, step)) == [-signal.SIGKILL]
    assert exit_codes((train, recipe, tmp_path / "killed"), (train, recipe, tmp_path / "whole")) == [0, 0]
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")


def train_without_room(out, room, name):
    """The kernel refuses to write past `room` bytes of any file."""
    sys.stdout = io.StringIO()  # pytest's is a file too
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    with pytest.raises(OSError, match=name) as caught:
        train(RECIPE, out)
    sys.exit(caught.value.errno)


@pytest.mark.parametrize(("room", "name"), [(200, "metrics.jsonl"), (1500, "checkpoint.safetensors")])
def test_full_disk_leaves_the_last_checkpoint_whole(expected, tmp_path, room, name):
    exit_codes((train, RECIPE, tmp_path, None, 2))
    checkpoint = contents(tmp_path)["checkpoint.safetensors"]
    assert exit_codes((train_without_room, tmp_path, room, name)) == [errno.EFBIG]
    assert contents(tmp_path)["checkpoint.safetensors"] == checkpoint
    assert not list(tmp_path.glob("*.partial"))
    assert exit_codes((train, RECIPE, tmp_path)) == [0]
    assert contents(tmp_path) == expected
