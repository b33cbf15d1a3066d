"""The files that `predict` writes, each as its pictures come."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from PIL import Image

from yolomods.boxes import Detections
from yolomods.errors import UserError
from yolomods.field.counting import Crossing, LineCounter
from yolomods.field.label_writers import LABEL_FORMATS, voc_xml, yolo_text
from yolomods.field.sources import Source
from yolomods.field.video import VideoWriter
from yolomods.files import CsvStream, OutputFolder
from yolomods.inference.drawing import draw_detections, draw_line
from yolomods.inference.results import coco_results

JPEG_QUALITY, FRAME_QUALITY = 90, 95
LONGEST_JPEG_SIDE = 65_500


class Wanted(NamedTuple):
    """`shown` are the labels that have a column."""

    names: Sequence[str]
    shown: Sequence[int]
    draws: bool
    label_formats: Sequence[str]
    counts_crossings: bool


class ResultsFolder(ExitStack):
    """The folder is made with the first result. Closing it leaves every file whole, after an interruption too."""

    def __init__(self, place: OutputFolder, sources: Sequence[Source], wanted: Wanted) -> None:
        super().__init__()
        self.place, self.wanted = place, wanted
        self.folder: Path | None = None
        self.pictures = self.frames = self.objects = 0
        self.crossed: Counter[int] = Counter()
        self._taken, self._has_video = {each.name for each in sources}, any(each.is_video for each in sources)
        self._video: VideoWriter | None = None
        if wanted.label_formats:
            _require_own_stems(sources)

    def add_picture(
        self,
        source: Source,
        image_id: int,
        found: Detections,
        size: tuple[int, int],
        picture: Image.Image | None = None,
    ) -> None:
        self._list(source, None, image_id, found, {})
        if self.wanted.label_formats:
            shutil.copyfile(str(source.place), self._file("images", source.name))
            self._label(source.name, found, size)
        if picture and self.wanted.draws:
            suffixes = (".jpg", ".jpeg", ".png") if max(size) <= LONGEST_JPEG_SIDE else (".png",)
            file = self._file("pictures", self._free_name(source.name, suffixes))
            draw_detections(picture, found, self.wanted.names).save(file, quality=JPEG_QUALITY)
        self.pictures += 1

    def add_frame(
        self,
        source: Source,
        number: int,
        image_id: int,
        found: Detections,
        frame: Image.Image,
        rate: float,
        counter: LineCounter | None,
    ) -> None:
        self._list(source, number, image_id, found, counter.tracks if counter else {})
        if self.wanted.label_formats:
            name = f"{source.name}/{PurePosixPath(source.name).stem}-{number:06d}.jpg"
            frame.save(self._file("images", name), quality=FRAME_QUALITY)
            self._label(name, found, frame.size)
        if self.wanted.draws:
            drawn = draw_detections(frame, found, self.wanted.names)
            if counter:
                draw_line(
                    drawn,
                    counter.line.ravel().tolist(),
                    self.wanted.names,
                    {each: counter.counts[each] for each in self.wanted.shown},
                )
            self._video = self._video or VideoWriter(
                self._file("videos", self._free_name(source.name, (".mp4",))), rate, frame.size
            )
            self._video.write(drawn)
        self.frames += 1

    def add_crossings(self, source: Source, number: int, crossings: Sequence[Crossing]) -> None:
        for track, label, direction in crossings:
            self._crossings.write([source.name, number, track, self.wanted.names[label], direction])

    def end_video(self, source: Source, counter: LineCounter | None) -> None:
        if self._video:
            self._video.close()
            self._video = None
        if counter and self.folder:
            self._totals.write([source.name, *self._by_class(counter.counts)])
            self.crossed += counter.counts

    def _open(self) -> None:
        self.folder = self.place.claim()
        self._json = self.enter_context((self.folder / "predictions.json").open("w"))
        self._json.write("[")
        self.callback(self._json.write, "]")
        classes = [*(self.wanted.names[label] for label in self.wanted.shown), "total"]
        self._counts = self._table("counts.csv", "file_name", *["frame"] * self._has_video, *classes)
        if self.wanted.counts_crossings:
            self._crossings = self._table("crossings.csv", "file_name", "frame", "track", "class", "direction")
            self._totals = self._table("line_counts.csv", "file_name", *classes)
        if "yolo" in self.wanted.label_formats:
            lines = "".join(" ".join(name.split()) + "\n" for name in self.wanted.names)
            self._file("labels", "classes.txt").write_text(lines, "utf-8", "backslashreplace")

    def _table(self, name: str, *header: str) -> CsvStream:
        table = CsvStream(self._file("", name))
        self.callback(table.close)
        table.write(header)
        return table

    def _list(
        self, source: Source, frame: int | None, image_id: int, found: Detections, tracks: dict[int, int]
    ) -> None:
        if not self.folder:
            self._open()
        rows = coco_results(found, image_id, source.name)
        for index, row in enumerate(rows if frame is not None else ()):
            row |= {"frame": frame} | ({"track": tracks[index]} if index in tracks else {})
        if rows:
            self._json.write(", " * bool(self.objects) + json.dumps(rows)[1:-1])
            self.objects += len(rows)
        counts = self._by_class(Counter(found["labels"].tolist()))
        self._counts.write([source.name, *[frame] * self._has_video, *counts])

    def _label(self, name: str, found: Detections, size: tuple[int, int]) -> None:
        for kind in self.wanted.label_formats:
            folder, suffix = LABEL_FORMATS[kind]
            content = yolo_text(found, *size) if kind == "yolo" else voc_xml(found, *size, name, self.wanted.names)
            self._file(folder, name).with_suffix(suffix).write_bytes(content)

    def _by_class(self, counts: Counter[int]) -> list[int]:
        return [*(counts[label] for label in self.wanted.shown), counts.total()]

    def _file(self, folder: str, name: str) -> Path:
        assert self.folder is not None
        (file := self.folder / folder / name).parent.mkdir(parents=True, exist_ok=True)
        return file

    def _free_name(self, name: str, suffixes: tuple[str, ...]) -> str:
        """A name with another suffix gains the first of these, so that `a.bmp` and `a.jpg` do not collide."""
        free = name
        while not free.lower().endswith(suffixes) or (free != name and free in self._taken):
            free += suffixes[0]
        self._taken.add(free)
        return free


def _require_own_stems(sources: Sequence[Source]) -> None:
    owners = {"classes": "the list of classes"}
    for name in (each.name for each in sources if not each.is_video):
        if (other := owners.setdefault(str(PurePosixPath(name).with_suffix("")), name)) != name:
            raise UserError(f"{name} and {other} would share one label file. Rename one, or predict them apart.")
