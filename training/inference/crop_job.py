"""Cropping many photographs into files, as `fastcrop crop` does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, cast

from fastcrop.training.inference.crop_preview import draw_preview
from fastcrop.training.inference.cropper import Analysis, Cropper, CropResult
from fastcrop.training.inference.pipeline import Failure, map_photos
from fastcrop.training.inference.request import MAX_TOP, Request
from fastcrop.training.photos.encoding import SAVED_SUFFIXES, Encoder, Encoding
from fastcrop.training.photos.finding import Skipped
from fastcrop.training.photos.formats import File, name_of
from fastcrop.training.photos.marks import contents_digest, digest
from fastcrop.training.photos.original import Original
from fastcrop.training.photos.outputs import OutputFolder

_PREVIEW = "_preview.jpg"
_NOT_RESUMABLE = "is damaged, or was made with other options or before the photograph changed"


class Cropped(NamedTuple):
    record: dict[str, Any]  # its line of JSON
    results: list[CropResult]


class _AlreadySaved(FileExistsError):
    pass


@dataclass(frozen=True)
class CropJob:
    requests: Mapping[str, Request]  # by the labels of their shapes
    encoding: Encoding = field(default_factory=Encoding)
    folder: OutputFolder | None = None
    with_crops: bool = True
    with_preview: bool = False
    skip_existing: bool = False
    deliver: Callable[[bytes], str] | None = None  # in place of a folder; returns where the file went

    def run(self, cropper: Cropper, sources: Sequence[File]) -> Iterator[Cropped | Skipped | Failure]:
        """One outcome for each source, in order."""
        requests = list(self.requests.values())
        analysed = cropper.analyse(
            sources, requests, heat=self.with_preview, for_saving=self.with_crops, screen=self._screen
        )
        for source, outcome in map_photos(self._finish, analysed):
            yield Skipped(source, "its crops exist") if isinstance(outcome, _AlreadySaved) else outcome

    def _screen(self, original: Original) -> None:
        """Spares the decoding of a photograph whose files are all there, or may not be replaced."""
        ranks = [request.top if self.skip_existing else 1 for request in self.requests.values()]
        self._missing(original, self._files(original, ranks))

    def _finish(self, source: File, analysis: Analysis) -> Cropped:
        original, results = analysis
        crops: list[dict[str, Any]] = [
            {"box": crop.box, "score": round(crop.score, 4)}
            | ({"shape": label.replace("-", ":")} if len(results) > 1 else {})
            for label, result in zip(self.requests, results, strict=True)
            for crop in result.crops
        ]
        record = {
            "path": name_of(source),
            "width": results[0].width,
            "height": results[0].height,
            "crops": crops,
        }
        try:
            files = self._files(original, [len(result.crops) for result in results])
            missing = self._missing(original, files)
            if self.with_crops:
                self._save_crops(analysis, files, missing, record)
            if self.with_preview and self.folder and (heat := results[0].heat):
                if _PREVIEW in missing:
                    picture = draw_preview(
                        original, [crop for result in results for crop in result.crops], heat
                    )
                    self.folder.write_picture(source, _PREVIEW, picture, files[_PREVIEW])
                record["preview"] = str(self.folder.path(source, _PREVIEW))
        finally:
            original.release()
        return Cropped(record, results)

    def _save_crops(
        self, analysis: Analysis, files: Mapping[str, str], missing: Sequence[str], record: dict[str, Any]
    ) -> None:
        original, results = analysis
        source, encoder = cast(File, original.source), Encoder(original, self.encoding)
        endings = [ending for ending in files if ending != _PREVIEW]
        cuts = [cut for result in results for cut in result.cuts()]
        encoded = encoder.files(cuts, [files[ending] for ending in endings])
        for crop, ending, contents in zip(record["crops"], endings, encoded, strict=True):
            if self.folder is not None:
                if ending in missing:
                    self.folder.write(source, ending, contents)
                crop["file"] = str(self.folder.path(source, ending))
            elif self.deliver is not None:
                crop["file"] = self.deliver(contents)
        if self.folder is not None and self.folder.overwrite:
            for label, result in zip(self.requests, results, strict=True):
                stale = range(len(result.crops) + 1, MAX_TOP + 1)
                self.folder.remove(source, [self._ending(rank, label, encoder.suffix) for rank in stale])
        if encoder.left_out:
            record["left_out"] = encoder.left_out

    def _files(self, original: Original, ranks: Sequence[int]) -> dict[str, str]:
        """The ending of each file, for so many ranks of each shape, with the digest of its options."""
        suffix = SAVED_SUFFIXES[self.encoding.format_for(original.header)]
        files = {
            self._ending(rank, label, suffix): request.digest(self.encoding)
            for (label, request), count in zip(self.requests.items(), ranks, strict=True)
            for rank in range(1, count + 1)
            if self.with_crops
        }
        if self.with_preview:
            files[_PREVIEW] = digest(
                [(request.top, request.digest(Encoding())) for request in self.requests.values()]
            )
        return files

    def _ending(self, rank: int, label: str, suffix: str) -> str:
        return f"_crop{rank}_{label}{suffix}" if len(self.requests) > 1 else f"_crop{rank}{suffix}"

    def _missing(self, original: Original, files: Mapping[str, str]) -> list[str]:
        """Those to be written. Raises if any may not be, before the first of them is."""
        source, missing = cast(File, original.source), list(files)
        if self.folder is None:
            return missing
        if self.skip_existing:
            contents = cache(partial(contents_digest, source))
            missing = [
                ending for ending in files if not self.folder.holds(source, ending, files[ending], contents)
            ]
            if not missing:
                raise _AlreadySaved
        for ending in missing:
            self.folder.check(source, ending, _NOT_RESUMABLE if self.skip_existing else "exists")
        return missing
