"""The cropper, and its answer for one photograph."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image

from fastcrop.training.inference.choosing import Crop, check_keep
from fastcrop.training.inference.crop_preview import draw_preview
from fastcrop.training.inference.pipeline import Failure, predict_one, predict_photos
from fastcrop.training.inference.proposals import (
    Heat,
    Inputs,
    crop_batch,
    load_cropping_model,
    needs_whole_photo,
    prepare,
)
from fastcrop.training.inference.request import Aspect, Place, Request, Size
from fastcrop.training.photos import Source, read_photo, read_reduced
from fastcrop.training.photos.finding import find_photos
from fastcrop.training.photos.original import Original
from fastcrop.training.runtime.devices import choose_device


@dataclass(frozen=True)
class CropResult:
    """Holds no pixels: its methods read `source` again."""

    source: Source
    width: int
    height: int
    crops: list[Crop]  # best first
    size: tuple[int, int] | None = None  # what the crops are resized to
    heat: Heat | None = field(default=None, repr=False, compare=False)

    def image(self) -> Image.Image:
        """The best crop, upright and in the photograph's own colours, with any profile in `info`."""
        return next(self.images())

    def images(self) -> Iterator[Image.Image]:
        original = self._original()
        return (original.cut(crop.box, self.size) for crop in self.crops)

    def files(self) -> Iterator[tuple[str, bytes]]:
        """The suffix and contents of each crop's file."""
        original = self._original()
        return ((original.suffix, original.encode(crop.box, self.size)) for crop in self.crops)

    def preview(self) -> Image.Image:
        """The ranked boxes beside the heat map."""
        if self.heat is None:
            raise ValueError("a preview needs the heat map: crop with heat=True")
        return draw_preview(self.source, self.crops, self.heat)

    def _original(self) -> Original:
        if self.size is None:
            return Original(self.source)
        width, height = self.size
        boxes = (crop.box for crop in self.crops)
        shrinks = (min((right - left) / width, (bottom - top) / height) for left, top, right, bottom in boxes)
        return Original(self.source, min(shrinks))


class Cropper:
    """Finds the best crops of photographs, with the packaged starter model or a trained `weights` file.

    >>> Cropper()("photo.jpg", aspect="16:9").crops[0].box
    """

    def __init__(
        self, weights: str | Path | None = None, *, device: str | None = None, batch_size: int = 8
    ) -> None:
        self.model = load_cropping_model(weights).to(choose_device(device))
        self.batch_size = batch_size

    def __call__(
        self,
        photo: Source,
        *,
        top: int = 1,
        aspect: Aspect | None = None,
        size: Size | None = None,
        zoom: bool = False,
        focus: Place | None = None,
        keep: Place | None = None,
        heat: bool = False,
    ) -> CropResult:
        """The best `top` crops of one file or PIL image. `heat` also keeps the map that a preview shows."""
        crop = partial(
            self.map, top=top, aspect=aspect, size=size, zoom=zoom, focus=focus, keep=keep, heat=heat
        )
        return predict_one(photo, crop, "Cropper.map")

    def map(
        self,
        photos: Source | Iterable[Source],
        *,
        top: int = 1,
        aspect: Aspect | None = None,
        size: Size | None = None,
        zoom: bool = False,
        focus: Place | None = None,
        keep: Place | None = None,
        heat: bool = False,
    ) -> Iterator[tuple[Source, CropResult | Failure]]:
        """Each photograph of these files, folders and images, in order, with its result or its error."""
        request = Request.parse(top, aspect, size, zoom, focus, keep)

        def read(source: Source) -> tuple[Source, Inputs]:
            if needs_whole_photo(self.model):
                photo = read_photo(source)
                inputs = prepare(self.model, photo, photo.size)
            else:
                inputs = prepare(self.model, *read_reduced(source, self.model.config.image_size))
            request.check_inside(*inputs.size)
            check_keep(inputs.size, request)
            return source, inputs

        def predict(batch: list[tuple[Source, Inputs]]) -> Iterator[CropResult]:
            answers = crop_batch(self.model, [inputs for _, inputs in batch], [request])
            for (source, inputs), ((crops,), shown) in zip(batch, answers, strict=True):
                yield CropResult(source, *inputs.size, crops, request.size, shown if heat else None)

        return predict_photos(find_photos(photos), read, predict, self.batch_size)
