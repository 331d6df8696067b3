import torch

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.job import run_job
from fastcrop.bench.suites import crop
from tests.training.pictures import save_cropper


def test_the_folder_jobs_run_beside_their_peers(tmp_path, monkeypatch):
    monkeypatch.setattr("fastcrop.training.inference.proposals.PACKAGED", save_cropper(tmp_path / "tiny"))
    monkeypatch.setattr(crop, "_SIZE", (504, 252))
    monkeypatch.setattr(crop, "_THUMBNAIL", 32)
    settings = Settings(torch.device("cpu"), torch.float32, quick=True)
    results = [run_job(job, settings) for job in crop.cases(settings) if job.name != "Cold start"]
    assert len(results) == 7
    for result in results:
        assert result.ours > 0 < result.peers["plain loop" if "Folder" in result.name else "libvips"]
        (note,) = result.notes
        assert note.endswith("MB each")
