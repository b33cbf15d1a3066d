"""What `ablate` and `compare` end with."""

from pathlib import Path

import torch

from yolomods.cli.tables import print_table
from yolomods.studies.costs import measure_costs
from yolomods.studies.formats import as_text
from yolomods.studies.report import REPORT_FILE, summary_of, write_study_report
from yolomods.studies.results import Findings


def publish(folder: Path, findings: Findings, device: torch.device, with_pictures: bool) -> None:
    tables = write_study_report(folder, findings, measure_costs(findings, device), with_pictures)
    for name in ("results", "differences") if findings.comparisons else ("results",):
        rows = [[as_text(cell) for cell in row] for row in tables[name].rows]
        print_table(name.title(), tables[name].headings, rows)
        print(tables[name].caption, end="\n\n")
    print(*findings.missing, summary_of(findings), f"The report is {folder / REPORT_FILE}.", sep="\n")
