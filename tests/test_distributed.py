"""Two gloo ranks on loopback."""

import os
import socket
from pathlib import Path

import pytest
import torch
import two_ranks
from commands import python, results

import defend
from defend.data.splits import sample


def torchrun(*arguments, **keywords):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = socket.if_nameindex()[0][1]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    done = python(*launcher, f"--master-port={port}", *arguments, env=environment, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(Path(two_ranks.__file__), folder)
    return folder


def test_steps_and_measurements_equal_one_process(folder):
    alone = two_ranks.outcomes()
    for rank in (0, 1):
        torch.testing.assert_close(
            torch.load(folder / f"{rank}.pt")[0], alone, rtol=1e-6, atol=1e-9
        )


def test_ranks_resume_from_the_first_ones_file(folder):
    (unbroken, resumed), (_, other) = (torch.load(folder / f"{rank}.pt")[1] for rank in (0, 1))
    torch.testing.assert_close([resumed, other], [unbroken, unbroken], rtol=0, atol=0)
    assert not (folder / "rank1").exists()


def test_what_trains_in_one_process_trains_in_two(folder):
    first, second = (torch.load(folder / f"{rank}.pt")[2] for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device", "gpus", "backend", "chosen"),
    [(None, 2, "cpu:gloo,cuda:nccl", [1]), (None, 1, "gloo", [0]), ("cpu", 2, "gloo", [])],
)
def test_ranks_use_nccl_only_with_a_gpu_each(device, gpus, backend, chosen, monkeypatch):
    calls = []
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda b, **_: calls.append(b))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with defend.distributed(device):
        assert calls == [*chosen, backend]


def test_the_first_rank_alone_writes_and_logs(tiny, tmp_path):
    small = [f"data={tiny}", "model=mlp", "train.epochs=2", "evaluate.n=3"]
    done = torchrun("-m", "--", "defend", "train", "goodfellow", *small, "--out", tmp_path)
    assert done.stdout.count("Report:") == len(list(tmp_path.glob("wandb/offline-run-*"))) == 1
    (run,) = results(tmp_path)["runs"]
    assert (run["fgsm"]["n"], run["images"]["index"]) == (40, sample(40, 3).tolist())
