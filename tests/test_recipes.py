import pytest
import torch

import defend
from defend import catalog
from defend.models.blueprint import Blueprint
from defend.recipe.recipe import read_recipe


@pytest.mark.parametrize("name", catalog.recipes())
def test_every_shipped_recipe_resolves(name):
    recipe = read_recipe(name)
    assert recipe.description
    union = {"linf": 0.3, "l2": 2, "l1": 10}
    assert all(job.eps in (0.1, 0.25, 0.3, {"l2": 2}, union) for job in recipe.jobs)


def test_overrides_win_over_variants():
    jobs = read_recipe(
        "quickstart",
        [
            "seeds=[1,2]",
            "train.epochs=9",
            "objective.eps=8/255",
            "model.name=mlp",
            "variants.pgd.objective.steps=7",
        ],
    ).jobs
    assert [job.label for job in jobs[:3]] == ["plain-seed1", "plain-seed2", "goodfellow-seed1"]
    assert {(job.train.epochs, job.eps, job.model) for job in jobs} == {(9, 8 / 255, "mlp")}
    assert jobs[-1].objective == defend.PGD(8 / 255, steps=7)


def test_another_name_drops_the_old_names_options_but_keeps_eps():
    (job,) = read_recipe("fast", ["objective=goodfellow", "model=madry", "data=fashion-mnist"]).jobs
    assert (job.objective, job.model_options) == (defend.Goodfellow(0.3), {})
    assert job.data.name == "fashion-mnist"


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = catalog.recipes()["fast"].read_text(encoding="utf-8")
    (tmp_path / "fast.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_recipe(str(tmp_path / "fast.toml")) == read_recipe("fast")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.epoch=3", "Did you mean 'train.epochs'"),
        ("trian.epochs=3", "Did you mean 'train'"),
        ("model.name=lenat", "Did you mean 'lenet'"),
        ("model.width=3", "model.width"),
        ("objective.eps=big", "number"),
        ("objective.eps=nan", "finite"),
        ("objective.eps=8", "8/255"),
        ("evaluate.eps=-1", "at least 0"),
        ("train.epochs=many", "train.epochs"),
        ("evaluate.effort=hard", "evaluate.effort"),
        ("seeds=[1,1]", "seeds"),
        ("variants.a/b.train.epochs=1", "folder"),
        ("epochs", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(override, cause):
    with pytest.raises(defend.DefendError, match=cause):
        read_recipe("goodfellow", [override])


def test_letter_case_does_not_matter(tmp_path):
    (tmp_path / "a.toml").write_text(
        "[Data]\nName = 'MNIST'\n[MODEL]\nName = 'LeNet'\nHidden = [9]\n[Train]\nOptimizer = 'SGD'"
    )
    (job,) = read_recipe(str(tmp_path / "a.toml"), ["Objective=PGD", "objective.Steps=2"]).jobs
    assert (job.data.name, job.model, job.model_options["hidden"]) == ("mnist", "lenet", (9,))
    assert (job.train.optimizer, job.objective) == ("sgd", defend.PGD(steps=2))


def test_a_convnet_is_built_as_its_tables_say():
    layers = 'model.convolutions=[{channels=4,kernel=5,stride=2,padding=2},{channels=6,pool="max"}]'
    (job,) = read_recipe("fast", [layers, "model.batch_norm=true", "model.hidden=[]"]).jobs
    model = Blueprint(job.model, (1, 28, 28), 10, job.model_options).build()
    names = "Threshold Conv2d BatchNorm2d SiLU Conv2d BatchNorm2d SiLU MaxPool2d Flatten Linear"
    assert " ".join(type(layer).__name__ for layer in model) == names
    assert model[-1].in_features == 6 * 6 * 6
    with pytest.raises(defend.DefendError, match="convolutions"):
        read_recipe("fast", ["model.convolutions=[{channels=4,kernal=5}]"])


def test_contrast_stretches_the_greys_and_still_rises_on_black_and_white():
    x = torch.tensor([0, 0.3, 0.4, 0.5, 0.7, 1], requires_grad=True)
    out = defend.Contrast(0.3, 0.7)(x)
    torch.testing.assert_close(out, torch.tensor([0, 0, 0.25, 0.5, 1, 1]), rtol=0, atol=2e-3)
    assert (torch.autograd.grad(out.sum(), x)[0] > 0).all()
    with pytest.raises(defend.DefendError, match="low must be below high"):
        defend.Contrast(0.7, 0.3)


def test_a_residual_block_starts_as_a_shift_and_learns_more():
    layers = "model={name='convnet',contrast=[0.2,0.6],convolutions=[{channels=4,blocks=2}]}"
    (job,) = read_recipe("natural", [layers]).jobs
    model = Blueprint(job.model, (1, 28, 28), 10, job.model_options).build()
    assert (model[0].low, model[0].high) == (0.2, 0.6)
    blocks, z = model[3:5], torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(blocks(z) - blocks(0 * z), z)
    x, y = (tensor[::200] for tensor in defend.load_data("mnist-sample"))
    defend.fit(model, (x, y), defend.Plain(), epochs=2, progress=False)
    assert not torch.allclose(blocks(z) - blocks(0 * z), z, atol=1e-5)


def test_a_convnet_can_start_sparse_and_hold_its_threshold():
    (job,) = read_recipe("fast", ["model.sparse=true", "model.gain=7"]).jobs
    model = Blueprint(job.model, (1, 28, 28), 10, job.model_options).build()
    *hidden, last = (w.flatten(1) for w in model.parameters() if w.dim() > 1)
    assert all(((rows != 0).sum(1) == 4).all() for rows in hidden)
    assert last.all()
    x, y = (tensor[::200] for tensor in defend.load_data("mnist-sample"))
    defend.fit(model, (x, y), defend.PGD(0.3, steps=1), epochs=2, progress=False)
    assert model[0].log_gain.exp().item() == pytest.approx(7)
