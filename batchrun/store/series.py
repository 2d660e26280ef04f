"""The runs that had no --out: runs/NAME/STAMP, with the link runs/NAME.latest beside them."""

import re
from pathlib import Path

from batchrun.store.folder import MANIFEST, RESULTS

RUNS = Path("runs")
LATEST = ".latest"
_STAMPED = re.compile(r"(\d{8}T\d{6}Z)(?:-(\d+))?")


def newest_first(series: Path) -> list[Path]:
    stamped = [
        (match[1], int(match[2] or 0), path.parent)
        for path in series.glob(f"*/{MANIFEST}")
        if (match := _STAMPED.fullmatch(path.parent.name))
    ]
    return [path for *_, path in sorted(stamped, reverse=True)]


def behind_link(path: Path) -> list[Path]:
    """The series' runs, if *path* goes by its `latest` link. That need not exist yet."""
    link = path.parent if path.name in (RESULTS, MANIFEST) else path
    return newest_first(link.with_suffix("")) if link.suffix == LATEST else []
