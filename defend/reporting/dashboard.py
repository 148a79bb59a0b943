"""A W&B workspace with a panel for each thing that defend logs."""

import wandb_workspaces.reports.v2 as panels
from wandb_workspaces import workspaces

from defend.errors import DefendError
from defend.reporting import summary, tracking
from defend.threats.names import SYMBOLS, UNION


def _curve(title: str, axis: str, *keys: str) -> panels.LinePlot:
    return panels.LinePlot(title=title, x=axis, y=list(keys), groupby_rangefunc="stddev")


def _against_robust(title: str, key: str) -> panels.ScatterPlot:
    x, y = panels.SummaryMetric(key), panels.SummaryMetric("robust_accuracy")
    return panels.ScatterPlot(title=title, x=x, y=y, range_y=(0, 1))


def workspace(entity: str, project: str) -> workspaces.Workspace:
    """The seeds of each variant and grid point are grouped, the most robust first."""
    probes = (f"validation/{name}_accuracy" for name in ("clean", "fgsm", "robust"))
    sections: dict[str, list[object]] = {
        f"Robustness against {title}": [
            _curve("Accuracy under every attack", "eps", f"worst_case/{kind}_accuracy"),
            _curve("Accuracy under FGSM", "eps", f"fgsm/{kind}_accuracy"),
            panels.BarPlot(
                title="Robust accuracy",
                metrics=[panels.SummaryMetric(f"robust/{kind}_accuracy")],
                range_x=(0, 1),
            ),
        ]
        for kind, title in (SYMBOLS | {UNION: "a union"}).items()
    }
    sections |= {
        "Clean against robust accuracy": [
            _against_robust("Robust against clean accuracy", "audited/clean_accuracy"),
            _against_robust(
                "Robust against FGSM accuracy: masking lies low right", "audited/fgsm_accuracy"
            ),
        ],
        "Training health": [
            _curve("Loss", "epoch", "train/loss"),
            _curve("Validation accuracy: clean, FGSM and PGD", "epoch", *probes),
            _curve("Training ε", "epoch", "train/eps"),
            _curve("Learning rate", "epoch", "train/learning_rate"),
        ],
        "DeepFool distances": [
            _curve(f"Share fooled within an {name} distance", "distance", f"deepfool/{norm}_fooled")
            for norm, name in summary.NORMS.items()
        ],
        "Examples": [panels.MediaBrowser(title="True → predicted", media_keys=["examples"])],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Robustness",
        sections=[
            workspaces.Section(name=name, panels=shown, is_open=True)
            for name, shown in sections.items()
        ],
        runset_settings=workspaces.RunsetSettings(
            groupby=[workspaces.Config("method")],
            order=[workspaces.Ordering(workspaces.Summary("robust_accuracy"), ascending=False)],
        ),
    )


def create(entity: str | None, project: str | None) -> str:
    """Save the workspace, and give its address."""
    try:
        own = tracking.logged_in_entity()
        if own is not None:
            return str(workspace(entity or own, project or tracking.project()).save().url)
    except Exception as error:  # the client's errors share no base class
        raise DefendError(f"W&B did not save the workspace: {error}") from error
    raise DefendError(
        "A workspace needs a W&B account: run `wandb login`. Without one, use `defend compare`."
    )
