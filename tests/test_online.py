"""The real W&B client in online mode, against the stand-in service."""

import getpass
import json
import re
import shlex
import socket
import statistics
import sys

import pytest
import wandb
from commands import invoke, python, results
from service import Service

from defend.commands.live import Live
from defend.reporting import tracking

pytestmark = pytest.mark.usefixtures("brief")
SMALL = ["natural", "model=mlp", "model.hidden=[8]", "train.epochs=4", "evaluate.n=3"]


@pytest.fixture
def service(monkeypatch):
    wandb.teardown()
    with Service() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
        server.down = False
        wandb.teardown()
        server.shutdown()


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    """`at` maps an epoch to what happens once it is logged."""

    def run(*arguments, at=None):
        events = iter((at or {}).get(epoch, lambda: None) for epoch in range(1, 99))
        with monkeypatch.context() as patch:
            patch.setattr(Live, "update_if_cheap", lambda _: next(events)())
            return invoke("train", *SMALL, f"data={tiny}", *arguments, "--out", tmp_path / "out")

    return run


def interrupt():
    raise KeyboardInterrupt


def epochs(run):
    return [epoch for epoch, _ in run.curve("epoch", "train/loss")]


def follow_hint(text):
    (hint,) = re.findall("run: (wandb sync .*)", text)
    done = python("-m", *shlex.split(hint), timeout=60)
    assert done.returncode == 0, done.stderr


def test_what_arrives_is_the_run_and_nothing_about_the_machine(service, train, tmp_path):
    done = train("--upload", "images", 'grid."train.momentum"=[0.8]', "evaluate.eps={l2=1}")
    (run,), (record,) = service.runs.values(), results(tmp_path / "out")["runs"]
    losses = [(epoch["epoch"], epoch["loss"]) for epoch in record["history"]["epochs"]]
    curve = list(zip(*map(record["worst_case"].get, ["epsilons", "accuracy"]), strict=True))
    assert run.curve("epoch", "train/loss") == losses
    assert run.curve("eps", "worst_case/accuracy") == curve
    assert run.curve("eps", "worst_case/l2_accuracy") == curve
    assert run.summary["robust/l2_accuracy"] == record["robust_accuracy"]
    assert run.summary["clean_accuracy"] == record["clean_accuracy"]
    assert run.config["method"] == "out/natural-momentum_0.8"
    assert (run.config["grid"], run.config["data"]["name"]) == ({"train.momentum": 0.8}, "tiny.npz")
    (shown,) = (row["examples"] for row in run.history if "examples" in row)
    assert all(run.files[name].startswith(b"\x89PNG") for name in shown["filenames"])
    assert run.exit_code == 0
    assert "wandb sync" not in done.output
    sent = b"".join(service.received)
    for secret in (socket.gethostname(), tmp_path.parent, sys.prefix, "torchvision=="):
        assert str(secret).encode() not in sent
    assert f'"{getpass.getuser()}"'.encode() not in sent
    assert {name.split("/")[0] for name in run.files} == {
        "config.yaml",
        "media",
        "wandb-summary.json",
    }


def test_a_resumed_run_goes_on_and_a_new_measurement_is_a_new_run(service, train):
    train(at={2: interrupt})
    (run,) = service.runs.values()
    assert (epochs(run), run.exit_code) == ([1, 2], 1)
    train()
    assert (epochs(run), run.exit_code, len(service.runs)) == ([1, 2, 3, 4], 0, 1)
    assert [row["_step"] for row in run.history] == list(range(len(run.history)))
    train("evaluate.eps=0.1")
    _, again = service.runs.values()
    assert epochs(again) == [1, 2, 3, 4]
    assert (run.summary["audit_eps"], again.summary["audit_eps"]) == (0.3, 0.1)


def test_an_offline_run_that_was_resumed_syncs_whole(service, train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        train(at={3: interrupt})
        text = train().output
    assert not service.received
    follow_hint(text)
    (run,) = service.runs.values()
    assert epochs(run) == [1, 2, 3, 4]
    assert [row["_step"] for row in run.history] == list(range(len(run.history)))
    assert tracking.sync_hint(tmp_path / "out") == []


def test_an_outage_costs_one_wait_and_the_hint_sends_the_rest(
    service, train, tmp_path, monkeypatch
):
    def outage():
        """Once part of the run has arrived, which the sync must not add a second time."""
        assert service.has_history.wait(60)
        service.down = True

    monkeypatch.setattr(tracking, "_FINISH_SECONDS", 1)
    monkeypatch.setitem(tracking._PRIVATE, "x_file_stream_transmit_interval", 0.05)
    with pytest.warns(UserWarning, match="may be incomplete") as warned:
        text = train("seeds=[0,1]", at={2: outage}).output
    assert sum("W&B" in str(warning.message) for warning in warned) == 1
    assert not any("robust_accuracy" in run.summary for run in service.runs.values())
    wandb.teardown()  # as when the command ends, so that no retry races with the sync
    service.down = False
    follow_hint(text)
    for record in results(tmp_path / "out")["runs"]:
        (run,) = service.named(f"natural-seed{record['seed']}")
        assert epochs(run) == [1, 2, 3, 4]
        assert run.summary["robust_accuracy"] == record["robust_accuracy"]
    assert tracking.sync_hint(tmp_path / "out") == []


def test_an_unreachable_service_is_waited_for_once(service, train, monkeypatch):
    monkeypatch.setattr(tracking, "_START_SECONDS", 1)
    service.down = True
    with pytest.warns(UserWarning, match="did not start") as warned:
        assert "W&B lacks 2 " in train("seeds=[0,1]").output
    assert sum("W&B" in str(warning.message) for warning in warned) == 1


def test_a_deleted_run_is_replaced_by_a_whole_new_one(service, train):
    train(at={2: interrupt})
    service.deleted.add(service.runs.popitem()[0])
    assert "wandb sync" not in train().output
    (run,) = service.runs.values()
    assert epochs(run) == [1, 2, 3, 4]


def test_weights_may_take_longer_than_the_usual_wait(service, train, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "_FINISH_SECONDS", 0.2)
    monkeypatch.setattr(tracking, "_WEIGHTS_SECONDS", 20)
    service.artifact_seconds = 0.5
    train("--upload", "weights")
    saved = (tmp_path / "out/natural-seed0/model.safetensors").read_bytes()
    assert service.artifact["model.safetensors"] == saved
    assert service.committed
    assert str(tmp_path).encode() not in b"".join(service.received)


def test_every_point_of_a_sweep_logs_once(service, train, tmp_path, monkeypatch):
    def point(name, *arguments):
        """As an agent starts it."""
        wandb.teardown()
        monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
        monkeypatch.setenv("WANDB_RUN_ID", name)
        train("data.validation=20", *arguments)
        return service.runs[name]

    first, again = point("first"), point("again")
    assert epochs(first) == epochs(again) == [1, 2, 3, 4]
    assert (
        first.summary["validation_robust_accuracy"] == again.summary["validation_robust_accuracy"]
    )
    seeds = point("seeds", "seeds=[0,1,2]")
    kept = [run["history"]["epochs"][-1] for run in results(tmp_path / "out")["runs"]]
    mean = statistics.mean(epoch["clean_accuracy"] for epoch in kept)
    assert seeds.summary["validation_clean_accuracy"] == pytest.approx(mean)
    in_sweep = {name for name, run in service.runs.items() if run.facts.get("sweep") == "sweep"}
    assert in_sweep == {"first", "again", "seeds"}
    assert [epochs(*service.named(f"natural-seed{seed}")) for seed in (1, 2)] == [[1, 2, 3, 4]] * 2


def test_the_workspace_is_saved(service):
    assert "me/defend" in invoke("dashboard").output
    (view,) = service.views
    section = json.loads(view["spec"])["section"]
    assert [key["name"].split(".")[0] for key in section["runSets"][0]["grouping"]] == ["method"]
    for kind in ("linf", "l2", "l1", "union"):
        assert f"worst_case/{kind}_accuracy" in view["spec"]
