"""One pass over a validation loader, on any number of processes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, distributed
from torch.utils.data import DistributedSampler

from yolomods.boxes import Detections
from yolomods.data.dataset import Truth
from yolomods.errors import NotFinite, UserError
from yolomods.evaluation.coco import detection_cap, score_detections
from yolomods.evaluation.collect import collect
from yolomods.evaluation.scores import Scores
from yolomods.hardware import in_process_group
from yolomods.heads import Targets
from yolomods.model import Detector
from yolomods.precision import no_autocast


class ScoringPass:
    """Collects each batch's detections, and gives every process the scores over all pictures, each counted once."""

    def __init__(self, model: Detector, loader: Any, class_order: Sequence[int] | None) -> None:
        if isinstance(loader, list | tuple | dict):
            raise UserError("DetectionModule scores one DataLoader at a time.")
        self.model, self.loader, self.class_order = model, loader, class_order
        self.pairs: list[tuple[Truth, Detections]] = []
        self.failure: str | None = None

    def add(self, images: Tensor, targets: Targets, step: str) -> None:
        most_labels = max(len(target["labels"]) for target in targets)
        cap = detection_cap(getattr(getattr(self.loader, "dataset", None), "most_labels", most_labels))
        # In float32 whatever the training's precision, so that `val` gives the same figure later.
        try:
            with no_autocast(images.device):
                self.pairs += collect(self.model, images, targets, cap, self.class_order)
        except NotFinite as error:
            self.failure = self.failure or f"In {step}: {error}"
            # The other processes would wait for this one, so they learn of it at the end.
            if not in_process_group():
                raise NotFinite(self.failure) from None

    def finish(self) -> Scores:
        truths, detections = zip(*self._gather(), strict=True)
        names = self.model.label_names
        if self.class_order is not None:
            names = [name for _, name in sorted(zip(self.class_order, names, strict=True))]
        return score_detections(truths, detections, names)

    def _gather(self) -> list[tuple[Truth, Detections]]:
        if not in_process_group():
            return self.pairs
        gathered: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(gathered, (self.pairs, self.failure))
        shards, failures = zip(*gathered, strict=True)
        if failure := next(filter(None, failures), None):
            raise NotFinite(failure)
        if not isinstance(getattr(self.loader, "sampler", None), DistributedSampler):
            return [pair for shard in shards for pair in shard]
        # That sampler deals the pictures in turn, then repeats some to make the shards equal.
        return [pair for turn in zip(*shards, strict=True) for pair in turn][: len(self.loader.dataset)]
