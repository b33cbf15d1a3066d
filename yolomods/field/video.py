"""Reading and writing video, a frame at a time, through OpenCV."""

import logging
import math
import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from yolomods.data.images import Pixels
from yolomods.errors import UserError

USUAL_RATE, HIGHEST_RATE = 30.0, 1000.0
# The others estimate their length, from the longest of their tracks.
COUNTING_CONTAINERS = (".mp4", ".m4v", ".mov", ".3gp", ".avi")
LEAST_SHARE, SPARE_FRAMES = 0.98, 2

log = logging.getLogger("yolomods")

# FFmpeg would print a line for each damaged block. We report the file.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")


class VideoReader:
    """A file or a camera's number. `length` is the number of frames that it claims to have, if any."""

    def __init__(self, place: Path | int) -> None:
        self.place, level = place, cv2.utils.logging.getLogLevel()
        if isinstance(place, Path) and not place.is_file():
            raise UserError(f"Cannot read the video {place}: it is not a file.")
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        try:
            self._capture = (
                cv2.VideoCapture(place) if isinstance(place, int) else cv2.VideoCapture(_name_of(place), cv2.CAP_FFMPEG)
            )
        finally:
            cv2.utils.logging.setLogLevel(level)
        if not self._capture.isOpened():
            raise self._unreadable()
        # A phone stores its video on its side, with a note.
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        rate, length = self._capture.get(cv2.CAP_PROP_FPS), self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.rate = rate if 0 < rate <= HIGHEST_RATE else USUAL_RATE
        self.length = int(length) if isinstance(place, Path) and 0 < length < math.inf else None

    def frames(self, step: int = 1) -> Iterator[tuple[int, Pixels]]:
        """Every `step`th frame, upright and in RGB, with its number from 0. Raises at the end if frames were lost."""
        seconds = 0.0
        for number in count():
            if not self._capture.grab():
                break
            seconds = max(seconds, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            if number % step == 0:
                is_read, frame = self._capture.retrieve()
                if not is_read:
                    break
                yield number, np.asarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), np.uint8)
        if not number:
            raise self._unreadable()
        if isinstance(self.place, int):
            raise UserError(f"The camera {self.place} stopped after {number:,} frames.")
        # By the time too, for a video whose rate varies.
        if self.length and max(number, seconds * self.rate) + SPARE_FRAMES < LEAST_SHARE * self.length:
            read = f"only {number:,} of the {self.length:,} frames that it claims were read"
            if self.place.suffix.lower() in COUNTING_CONTAINERS and _stored_frames(self.place) < self.length:
                raise UserError(f"The video {self.place} is damaged: {read}.")
            log.warning("In %s, %s. It is trimmed, has longer sound, or is damaged.", self.place, read)

    def close(self) -> None:
        self._capture.release()

    def _unreadable(self) -> UserError:
        if isinstance(self.place, int):
            return UserError(f"There is no file or folder '{self.place}', and no camera of that number can be opened.")
        return UserError(f"Cannot read the video {self.place}: it is empty, damaged or of a kind that OpenCV lacks.")


class VideoWriter:
    """MPEG-4, the one encoder that every OpenCV wheel has. The first frame decides the size."""

    def __init__(self, path: Path, rate: float, size: tuple[int, int]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The format needs even sides.
        self._size = size[0] + size[0] % 2, size[1] + size[1] % 2
        code = cv2.VideoWriter.fourcc(*"mp4v")
        self._writer = cv2.VideoWriter(_name_of(path), cv2.CAP_FFMPEG, code, round(rate, 2) or 0.01, self._size)
        if not self._writer.isOpened():
            raise UserError(f"Cannot write the video {path}. --draw no leaves it out.")

    def write(self, frame: Image.Image) -> None:
        self._writer.write(cv2.cvtColor(np.asarray(frame.crop((0, 0, *self._size))), cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self._writer.release()


def _stored_frames(path: Path) -> int:
    """Without decoding, and with those that a lossless trim only hides."""
    capture = cv2.VideoCapture(_name_of(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1])
    return sum(iter(capture.grab, False))


def _name_of(path: Path) -> Any:
    """Absolute, or FFmpeg would read `a:b.mp4` as a protocol. As bytes, for a name that is not UTF-8."""
    return os.fsencode(path.absolute())
