"""The cropper, and its answer for one photograph."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

from PIL import Image

from fastcrop.training.inference.choosing import Crop, check_keep
from fastcrop.training.inference.crop_preview import draw_preview
from fastcrop.training.inference.pipeline import PIXELS_AT_ONCE, Failure, Photo, predict_one, predict_photos
from fastcrop.training.inference.proposals import (
    Heat,
    Inputs,
    crop_batch,
    load_cropping_model,
    needs_whole_photo,
    prepare,
)
from fastcrop.training.inference.request import Aspect, Place, Request, Size
from fastcrop.training.photos import Source, read_photo
from fastcrop.training.photos.encoding import Encoder, Encoding, saved_without
from fastcrop.training.photos.finding import find_photos
from fastcrop.training.photos.formats import name_of
from fastcrop.training.photos.original import Cut, Original
from fastcrop.training.runtime.devices import choose_device

_SMALL_MODEL_SIDE = 256  # above it, a batch on every thread would take too much memory


@dataclass(frozen=True)
class CropResult:
    """Holds no pixels: its methods read `source` again."""

    source: Source = field(repr=False)
    width: int
    height: int
    crops: list[Crop]  # best first
    request: Request
    heat: Heat | None = field(default=None, repr=False, compare=False)

    @property
    def size(self) -> tuple[int, int] | None:
        """What the crops are resized to."""
        return self.request.size

    def image(self) -> Image.Image:
        """The best crop, upright and in the photograph's own colours, with any profile in `info`."""
        return next(self.images())

    def images(self) -> Iterator[Image.Image]:
        original = Original(self.source)
        for picture in original.stills(self.cuts()):
            (image,) = picture.images()
            image.info = {"icc_profile": original.header.profile} if original.header.profile else {}
            yield image

    def files(self, *, format: str | None = None, quality: int | None = None) -> Iterator[tuple[str, bytes]]:
        """The suffix and contents of each crop's file. A warning names what they cannot hold."""
        encoding = Encoding.parse(format, quality)
        encoder = Encoder(Original(self.source), encoding)
        options = [self.request.digest(encoding)] * len(self.crops)

        def encoded() -> Iterator[tuple[str, bytes]]:
            named = 0
            for contents in encoder.files(self.cuts(), options):
                if news := encoder.left_out[named:]:
                    warnings.warn(saved_without(name_of(self.source), news), stacklevel=2)
                    named += len(news)
                yield encoder.suffix, contents

        return encoded()

    def preview(self) -> Image.Image:
        """The ranked boxes beside the heat map."""
        if self.heat is None:
            raise ValueError("a preview needs the heat map: crop with heat=True")
        return draw_preview(Original(self.source), self.crops, self.heat)

    def cuts(self) -> list[Cut]:
        return [self.request.cut(crop.box) for crop in self.crops]


class Analysis(NamedTuple):
    original: Original
    results: list[CropResult]  # one for each request


class Cropper:
    """Finds the best crops of photographs, with the packaged model or a trained `weights` file.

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
        enlarge: bool = True,
        heat: bool = False,
    ) -> CropResult:
        """The best `top` crops of one file, its bytes or a PIL image. `heat` keeps the map for a preview."""
        request = Request.parse(top, aspect, size, zoom, focus, keep, enlarge)
        return predict_one(photo, partial(self._map, request=request, heat=heat), "Cropper.map")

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
        enlarge: bool = True,
        heat: bool = False,
        recursive: bool = False,
    ) -> Iterator[tuple[Source, CropResult | Failure]]:
        """Each photograph of these files, folders and images, in order, with its result or its error."""
        request = Request.parse(top, aspect, size, zoom, focus, keep, enlarge)
        return self._map(find_photos(photos, recursive=recursive), request, heat)

    def _map(
        self, photos: list[Source], request: Request, heat: bool
    ) -> Iterator[tuple[Source, CropResult | Failure]]:
        return (
            (source, outcome if isinstance(outcome, Failure) else outcome.results[0])
            for source, outcome in self.analyse(photos, [request], heat=heat)
        )

    def analyse(
        self,
        sources: Iterable[Photo],
        requests: Sequence[Request],
        *,
        heat: bool = False,
        for_saving: bool = False,
        screen: Callable[[Original], None] = lambda _: None,
    ) -> Iterator[tuple[Photo, Analysis | Failure]]:
        """`screen` may raise, to refuse a photograph before it is decoded.

        With `for_saving`, originals keep the pixels for their crops, as far as memory allows.
        """
        waiting: WeakSet[Original] = WeakSet()
        counting = threading.Lock()

        def read(source: Source) -> tuple[Original, Inputs]:
            screen(original := Original(source))
            inputs = self._inputs(original, requests)
            likely = [request.likely_cut(*original.header.size) for request in requests]
            original.release(but_for=likely if for_saving else ())
            with counting:
                waiting.add(original)
                if sum(other.held_pixels for other in waiting) > PIXELS_AT_ONCE:
                    original.release()
            return original, inputs

        def predict(batch: list[tuple[Original, Inputs]]) -> Iterator[Analysis]:
            answers = crop_batch(self.model, [inputs for _, inputs in batch], requests)
            for (original, inputs), (chosen, shown) in zip(batch, answers, strict=True):
                results = [
                    CropResult(original.source, *inputs.size, crops, request, shown if heat else None)
                    for crops, request in zip(chosen, requests, strict=True)
                ]
                yield Analysis(original, results)

        on_cpu = next(self.model.parameters()).device.type == "cpu"
        small = self.model.config.image_size <= _SMALL_MODEL_SIDE
        return predict_photos(sources, read, predict, self.batch_size, side_by_side=on_cpu and small)

    def _inputs(self, original: Original, requests: Sequence[Request]) -> Inputs:
        size = original.header.size
        try:
            for request in requests:
                request.check_inside(*size)
                check_keep(size, request)
        except ValueError as error:
            raise ValueError(f"{name_of(original.source)}: {error}") from None
        if needs_whole_photo(self.model):
            return prepare(self.model, read_photo(original.source), size)
        side = self.model.config.image_size
        square = original.glance(side).resize((side, side), Image.Resampling.BILINEAR)
        return prepare(self.model, original.in_srgb(square), size)  # a profile is slow on many pixels
