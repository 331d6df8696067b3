import gc
import hashlib
import os
import time

import pytest
import torch

from fastcrop.training.data import cache
from fastcrop.training.data.cache import Photos, file_fingerprint, fingerprint
from tests.training.runs import exit_codes


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCROP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_SETTLED_NANOSECONDS", 0)
    (tmp_path / "data").mkdir()
    paths = [tmp_path / "data" / f"{number}.txt" for number in range(5)]
    for number, path in enumerate(paths):
        path.write_text(str(number))
    return paths


def load(paths, size=2):
    """The photographs, and the names of those that were decoded."""
    decoded = []

    def prepare(path):
        decoded.append(path.name)
        return {"pixels": torch.full((size,), float(path.read_text()), dtype=torch.float16)}

    photos = Photos(paths, prepare, {"size": size})
    photos.build()
    return photos, decoded


def values(photos, **options):
    return photos.batch(torch.arange(len(photos.paths)), **options)["pixels"][:, 0].tolist()


def test_each_file_is_decoded_once_for_each_setting_and_the_dataset_is_left_alone(files):
    assert len(load(files)[1]) == 5
    photos, decoded = load(files[::-1])
    assert (values(photos), decoded) == ([4, 3, 2, 1, 0], [])
    assert (values(photos, cached=False), len(decoded)) == ([4, 3, 2, 1, 0], 5)
    assert len(load(files, size=3)[1]) == 5
    assert sorted(files[0].parent.iterdir()) == files
    assert photos.folder.stat().st_mode & 0o077 == 0


def test_entries_go_after_a_month_unused_and_nothing_else_does(files):
    old, used, recent = (load(files, size)[0].folder for size in (2, 3, 4))
    mine = next(old.iterdir()) / "mine.safetensors"
    mine.touch()
    for folder, days in (old, 31), (used, 31), (recent, 29):
        os.utime(folder, (0, time.time() - days * 24 * 3600))
    assert load(files, 3)[1] == []
    assert list(old.rglob("*.safetensors")) == [mine]
    assert (len(load(files, 4)[1]), len(load(files, 2)[1])) == (0, 5)


def test_file_that_changed_but_kept_its_size_and_date_is_noticed(files, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NANOSECONDS", 10**12)
    load(files)
    before = files[2].stat()
    files[2].write_text("9")
    os.utime(files[2], ns=(before.st_atime_ns, before.st_mtime_ns))
    photos, decoded = load(files)
    assert (values(photos), decoded) == ([0, 1, 9, 3, 4], ["2.txt"])


def test_only_changed_files_are_hashed_again(files, monkeypatch):
    before, hashed, digest = fingerprint(files), [], cache._digest
    monkeypatch.setattr(cache, "_digest", lambda path: hashed.append(path) or digest(path))
    assert (fingerprint(files), hashed) == (before, [])
    files[1].write_text("11")
    assert fingerprint(files) != before
    assert hashed == [files[1]]


def test_fingerprints_are_those_of_options_format_1(files):
    digests = [hashlib.sha256(path.read_bytes()) for path in files]
    assert fingerprint(files) == hashlib.sha256(b"".join(d.digest() for d in digests)).hexdigest()[:16]
    assert file_fingerprint(files[0]) == digests[0].hexdigest()[:16]


def test_missing_and_damaged_entries_are_made_again_even_during_a_run(files):
    photos, decoded = load(files)
    gone, empty, cut, *_ = photos.folder.glob("*/*.safetensors")
    gone.unlink()
    os.truncate(empty, 0)
    os.truncate(cut, cut.stat().st_size - 1)
    assert (values(photos), len(decoded)) == ([0, 1, 2, 3, 4], 8)


def test_file_that_changes_during_a_run_is_not_cached_as_the_old_one(files):
    photos = Photos(files, lambda path: {"pixels": torch.tensor([int(path.read_text())])}, {})
    files[3].write_text("7")
    with pytest.raises(ValueError, match=r"3\.txt has changed"):
        photos.build()


def test_cache_that_cannot_be_written_names_the_override(files, monkeypatch):
    monkeypatch.setenv("FASTCROP_CACHE", str(files[0]))
    with pytest.raises(OSError, match=r"^cannot write the cache .*FASTCROP_CACHE"):
        load(files)


def build(folder, paths):
    os.environ["FASTCROP_CACHE"] = str(folder)
    assert values(load(paths, size=10**6)[0]) == [0, 1, 2, 3, 4] * 4


def test_several_runs_build_at_once(files, tmp_path):
    assert exit_codes(*[(build, tmp_path / "cache", files * 4)] * 3) == [0, 0, 0]
    assert load(files, size=10**6)[1] == []


def test_no_photograph_stays_in_memory(files):
    def tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    before = tensors()
    photos, _ = load(files)
    values(photos)
    assert tensors() == before
