"""The budget and the bounds that a model was trained for, where the user gives none."""

import torch
from torch import Tensor, nn

from defend.errors import require
from defend.threats.box import UNIT, Bounds, Box
from defend.threats.budgets import USUAL_SHARE, Budget, threat_of, usual_budget
from defend.threats.norms import Linf
from defend.threats.threat import Threat

AUTO = "auto"  # as `bounds`: those of the threat, or else the model's own, or else 0 to 1


def note(model: nn.Module, eps: Budget | None, bounds: Bounds, *, rescaled: bool) -> None:
    """As plain values, so that the model can still be copied and pickled.

    `rescaled` says that its inputs may have been pixels that were scaled to fill the bounds.
    """
    vars(model).update(training_bounds=Box.of(bounds).spec, training_rescaled=rescaled)
    if eps is not None:
        vars(model)["training_eps"] = threat_of(eps, None).spec


def _noted(model: nn.Module, name: str) -> list[nn.Module]:
    """The outermost modules with this note: the model, or those that it wraps."""
    if name in vars(model):
        return [model]
    return [found for child in model.children() for found in _noted(child, name)]


def are_unit_pixels(x: Tensor) -> bool:
    levels = 255 * x[:64].float()
    on_grid = torch.allclose(levels, levels.round(), atol=1e-3)
    return bool(on_grid and levels.min() >= 0 and levels.max() <= 255 and len(levels.unique()) > 3)


def box_for(model: nn.Module, x: Tensor, bounds: Bounds, eps: Budget | None = None) -> Box:
    if not (isinstance(bounds, str) and bounds == AUTO):
        return Box.of(bounds)
    if isinstance(eps, Threat) and eps.bounds is not None:
        return eps.bounds
    noted = {vars(module)["training_bounds"] for module in _noted(model, "training_bounds")} or {
        UNIT
    }
    require(len(noted) == 1, "The model's parts were trained with different bounds. Set bounds.")
    box = Box.of(noted.pop())
    rescaled = any(module.training_rescaled for module in _noted(model, "training_rescaled"))
    require(
        box.spec in (UNIT, None) or not rescaled or not are_unit_pixels(x),
        f"The model was trained with the bounds {box.spec}, but these inputs are pixels from 0 to "
        "1. Read them with defend.load_data(..., model=model), or set bounds if they are right.",
    )
    return box


def trained_threat(model: nn.Module, box: Box) -> Threat:
    """What the model was trained against; or else L∞ of the usual share of the inputs' range."""
    threats = []
    for module in _noted(model, "training_eps"):
        threat = threat_of(module.training_eps, None)
        own = Box.of(vars(module).get("training_bounds", UNIT)).pair
        if module is not model and own and box.pair:  # its wrapper may rescale the inputs
            threat = threat.scaled((box.pair[1] - box.pair[0]) / (own[1] - own[0]))
        threats.append(threat.spec)
    require(
        all(spec == threats[0] for spec in threats),
        "The model's parts were trained with different budgets. Set eps.",
    )
    return threat_of(threats[0] if threats else Linf(usual_budget(box, USUAL_SHARE)), box)
