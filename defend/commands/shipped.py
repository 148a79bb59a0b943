"""`defend list`. It imports no torch."""

import tomllib
from pathlib import Path

from defend import catalog
from defend.reporting.summary import tally
from defend.storage.files import Record, read_json


def judgements(recipe: Path) -> list[Record]:
    """Each `claims.json` that is kept beside a recipe, as NAME.json or NAME.PART.json.

    A claim that one of them judges is left out of those that did not run it.
    """
    paths = sorted(recipe.parent.glob(f"{recipe.stem}.*json"), key=lambda path: path.stem)
    kept = [*map(read_json, paths)]
    judged = {c["name"] for each in kept for c in each["claims"] if c["verdict"] != "not run"}
    for each in kept:
        each["claims"] = [
            c for c in each["claims"] if c["verdict"] != "not run" or c["name"] not in judged
        ]
    return kept


def list_shipped() -> None:
    groups = {
        "Recipes (defend train": catalog.recipes(),
        "Papers (defend reproduce": catalog.papers(),
    }
    for title, recipes in groups.items():
        print(f"{title} NAME)")
        for name, path in recipes.items():
            print(f"  {name:16}{tomllib.loads(path.read_text(encoding='utf-8'))['description']}")
            if claims := [claim for each in judgements(path) for claim in each["claims"]]:
                print(f"  {'':16}{tally(claims)}")
        print()
    print("Models (defend evaluate NAME), each trained by the recipe of that name")
    print(f"  {', '.join(catalog.checkpoints())}")
