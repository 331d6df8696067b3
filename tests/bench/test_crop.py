import torch

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.job import run_job
from fastcrop.bench.suites import crop
from tests.training.pictures import save_cropper


def test_the_folder_jobs_run_beside_the_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setattr("fastcrop.training.inference.proposals.PACKAGED", save_cropper(tmp_path / "tiny"))
    monkeypatch.setattr(crop, "_SIZE", (504, 252))
    settings = Settings(torch.device("cpu"), torch.float32, quick=True)
    results = [run_job(job, settings) for job in crop.cases(settings) if job.name.startswith("Folder")]
    assert len(results) == 2
    for result in results:
        assert result.ours > 0 < result.peers["plain loop"]
        assert [note.split(",")[0] for note in result.notes] == ["4 JPEGs of 504x252"]
