"""`defend list`. It imports no torch."""

import tomllib

from defend import catalog
from defend.reporting.summary import tally
from defend.storage.files import read_json


def list_shipped() -> None:
    groups = {
        "Recipes (defend train": catalog.recipes(),
        "Papers (defend reproduce": catalog.papers(),
    }
    for title, recipes in groups.items():
        print(f"{title} NAME)")
        for name, path in recipes.items():
            print(f"  {name:16}{tomllib.loads(path.read_text(encoding='utf-8'))['description']}")
            if (judged := path.with_suffix(".json")).exists():
                print(f"  {'':16}{tally(read_json(judged)['claims'])}")
        print()
    print("Models (defend evaluate NAME), each trained by the recipe of that name")
    print(f"  {', '.join(catalog.checkpoints())}")
