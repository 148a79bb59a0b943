"""A misspelt keyword, or a value of the wrong kind, is refused by name."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import defend

X, Y = torch.linspace(0, 1, 24).view(8, 3), torch.arange(8) % 2


def call(function, **keywords):
    torch.manual_seed(0)
    together = function in (defend.fit, defend.evaluate, defend.fgsm_sweep)
    return function(nn.Linear(3, 2), *([(X, Y)] if together else [X, Y]), **keywords)


@pytest.mark.parametrize(
    ("function", "name", "value", "wanted"),
    [
        (partial(call, defend.fit), "learning_rate", "1e-3", "a number"),
        (partial(call, defend.fit), "on_epoch", [print], "a function or None"),
        (partial(call, defend.evaluate), "n", 4.0, "a whole number or None"),
        (partial(call, defend.evaluate), "effort", 2, "a name"),
        (partial(call, defend.pgd), "random_start", "no", "True or False"),
        (partial(call, defend.iterated_fgsm), "steps", 1e3, "a whole number"),
        (partial(call, defend.deepfool), "overshoot", None, "a number"),
        (defend.Goodfellow, "clip", "false", "True or False"),
        (defend.TRADES, "beta", "6", "a number"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(function, name, value, wanted):
    with pytest.raises(defend.DefendError) as caught:
        function(**{name: value})
    assert str(caught.value) == f"{name} must be {wanted}, not {value!r}."


@pytest.mark.parametrize(
    "function", [defend.fgsm, defend.pgd, defend.deepfool, defend.fgsm_sweep, defend.evaluate]
)
def test_a_misspelt_keyword_gets_the_right_one(function):
    with pytest.raises(defend.DefendError, match="Did you mean 'bounds'"):
        call(function, bound=(0, 1))


def test_numpy_and_torch_scalars_count_as_plain_ones():
    theirs = {"steps": np.int64(3), "step_size": torch.tensor(0.125), "random_start": np.False_}
    plain = {name: value.item() for name, value in theirs.items()}
    assert call(defend.pgd, **theirs).equal(call(defend.pgd, **plain))
