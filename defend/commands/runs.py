"""`defend runs`: list the experiments under a folder, and write its index. No torch is imported."""

import os
from pathlib import Path

from defend.errors import printable, require
from defend.reporting.index import INDEX, listed_under, write_index
from defend.reporting.listing import as_text
from defend.reporting.survey import Survey


def list_runs(folder: Path, *, seeds: bool) -> None:
    root = folder.expanduser().resolve()
    require(root.is_dir(), f"There is no folder {folder}. Name one that holds output folders.")
    writable = os.access(root, os.W_OK)
    listed = write_index(root) if writable else listed_under(root, Survey({}))
    print(as_text(listed, seeds=seeds) if listed["experiments"] else "No experiments yet.")
    closing = f"Page: {folder / INDEX}" if writable else f"No page: {folder} is read-only."
    print(f"\n{printable(closing)}")
