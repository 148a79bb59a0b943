import copy
import os
import socket

import numpy as np
import pytest
import torch
import wandb
from commands import python
from hypothesis import settings
from torch import nn

import defend
from defend.attacks.planes import Method
from defend.audit import evaluate as audit
from defend.audit import radii
from defend.audit.plans import PLANS, Stage
from defend.models.architectures import lenet, strided
from defend.reporting import page

RECIPE = """
description = "<script>alert(1)</script>"
data = { name = "mnist-sample", validation = 50 }
model = { name = "mlp", hidden = [16] }
train = { epochs = 2, batch_size = 256, learning_rate = 0.01 }
evaluate = { n = 10, eps = 0.35 }
[variants.plain]
objective = "plain"
seeds = [0, 1]
[variants.fgsm]
objective.eps = 0.1
"""


# Two workers share the cores, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        help="Run only the tests marked `portable`, on cuda, mps, or sim (the stand-in).",
    )


def pytest_configure(config):
    if config.getoption("accelerator") == "sim":
        import second_device  # noqa: F401 (it cannot be taken out of a process again)


def pytest_collection_modifyitems(config, items):
    if config.getoption("accelerator"):
        items[:] = [item for item in items if item.get_closest_marker("portable")]


@pytest.fixture(autouse=True)
def device(request):
    """Where a test's tensors and models are made."""
    if not (name := request.config.getoption("accelerator")):
        yield torch.device("cpu")
        return
    with torch.device(name):
        yield torch.zeros(()).device


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """No W&B account, no data root, and no connection beyond loopback."""
    scratch = tmp_path_factory.mktemp("home")
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        if host not in ("localhost", "127.0.0.1"):
            raise socket.gaierror("tests have no network")
        return resolve(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in [
            n for n in os.environ if n.startswith("WANDB_") or n.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        for name in (
            "DEFEND_DATA",
            "WANDB_DATA_DIR",
            "WANDB_CACHE_DIR",
            "WANDB_CONFIG_DIR",
            "NETRC",
        ):
            patch.setenv(name, str(scratch / name))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setattr(socket, "getaddrinfo", loopback_only)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def undrawn(request, monkeypatch):
    """Drawing takes seconds, so a report made in this process has figures only on request."""
    if not request.node.get_closest_marker("drawn"):
        monkeypatch.setattr(page, "figures", lambda _: {})


@pytest.fixture
def unlogged(monkeypatch):
    """The client reads its mode once, and keeps it until it is torn down."""
    wandb.teardown()
    monkeypatch.setenv("WANDB_MODE", "disabled")
    yield
    wandb.teardown()


@pytest.fixture
def brief(monkeypatch):
    """A short audit, for tests that are not about its strength."""
    stages = [
        Stage("apgd", 10, 1.0, fresh=False),
        Stage("apgd-targeted", 10, 1),
        Stage("square", 9, 1),
    ]
    for name in ("box", "round", "sparse"):
        monkeypatch.setitem(PLANS, name, (stages, []))
    for module in (audit, radii):
        monkeypatch.setattr(module, "Method", lambda ball, n, *rest: Method(ball, min(n, 3), *rest))


@pytest.fixture(scope="session")
def train_set():
    return defend.load_data("mnist-sample")


@pytest.fixture
def digits(forty, device):
    return tuple(tensor.to(device) for tensor in forty)


@pytest.fixture(scope="session")
def forty():
    """Forty test digits."""
    x, y = defend.load_data("mnist-sample", "test")
    return x[::50].clone(), y[::50].clone()


@pytest.fixture(scope="session")
def trained(train_set):
    torch.manual_seed(0)
    model = lenet((1, 28, 28), 10, channels=(8, 16), hidden=(32,))
    defend.fit(
        model, train_set, defend.Plain(), epochs=1, learning_rate=0.01, device="cpu", progress=False
    )
    return model.eval()


@pytest.fixture
def cnn(trained, device):
    """A small undefended CNN that a test may change."""
    return copy.deepcopy(trained).to(device)


@pytest.fixture
def noisy_net(device):
    """Untrained, with dropout and batch norm."""
    model = strided((1, 28, 28), 10, channels=(4, 8), hidden=(16,), batch_norm=True)
    return model.insert(len(model) - 1, nn.Dropout(0.3))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, train_set, forty):
    """A file of 100 training and 40 test digits."""
    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    x, y = (tensor[::100] for tensor in train_set)
    np.savez(path, x_train=x, y_train=y, x_test=forty[0], y_test=forty[1])
    return path


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("work") / "small.toml"
    path.write_text(RECIPE)
    return path


@pytest.fixture(scope="session")
def finished(recipe):
    """The output folder and terminal text of a user who is not logged in to W&B."""
    environment = {k: v for k, v in os.environ.items() if k != "WANDB_MODE"}
    environment["WANDB_BASE_URL"] = "http://127.0.0.1:9"
    done = python("-m", "defend", "train", recipe, cwd=recipe.parent, env=environment)
    assert done.returncode == 0, done.stderr
    (folder,) = recipe.parent.glob("runs/small-*")
    return folder, done.stdout
