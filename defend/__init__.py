"""Adversarial training, and robustness measurements that can be trusted.

The public names load on first use, so that `defend --help` does not wait for torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from defend.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from defend import catalog` asks here first, and must fall through to the submodule.
        private = name.startswith("_") and name != "__all__"
        if private or find_spec(f"{__name__}.{name}"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("defend.api"), name)

    def __dir__() -> list[str]:
        return list(import_module("defend.api").__all__)
