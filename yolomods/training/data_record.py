"""What a run keeps about its data."""

from pathlib import Path

from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_info

from yolomods.data.division_file import DIVISION_FILE, DIVISION_FOLDER, write_division
from yolomods.data.findings import FINDINGS_FILE, write_findings
from yolomods.training.datamodule import DetectionDataModule


def record_data(trainer: Trainer, folder: Path) -> None:
    """Keep with a run what was changed or left out of its data, and how the data was divided if the run did that."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not (trainer.is_global_zero and isinstance(data, DetectionDataModule) and (selection := data.selection)):
        return
    if any(folder.resolve().is_relative_to(each.resolve()) for each in selection.dataset.folders()):
        return
    if selection.membership and not (folder / DIVISION_FOLDER / DIVISION_FILE).exists():
        write_division(folder / DIVISION_FOLDER, selection.dataset, selection.membership)
    if selection.dataset.findings and not (folder / FINDINGS_FILE).exists():
        write_findings(folder / FINDINGS_FILE, selection.dataset.findings)
        rank_zero_info(f"Each finding about the data is listed in {folder / FINDINGS_FILE}.")
