"""Settings from a user's file are checked against annotations, and converted only where YAML blurs the type."""

from pathlib import Path
from typing import Literal

import pytest

from megatron_rl.errors import UserError
from megatron_rl.keys import checked


@pytest.mark.parametrize(
    ("annotation", "value", "converted"),
    [
        (str, 7, "7"),
        (float, "1e-3", 0.001),
        (float | None, 2, 2.0),
        (list[str], "stop", ["stop"]),
        (str | list[str], ["a"], ["a"]),
        (dict[str, list[str]], {1: "math"}, {"1": ["math"]}),
        (Path, "rows.csv", "rows.csv"),
    ],
)
def test_what_is_converted(annotation, value, converted):
    assert repr(checked({"key": value, "other": None}, {"key": annotation, "other": int})) == repr({"key": converted})


@pytest.mark.parametrize(
    ("annotation", "values", "wanted"),
    [
        (int, ["1", 1.0, True], "a whole number"),
        (float, [True, "nan", "secret", 10**400], "a number"),
        (bool, [1, "true"], "true or false"),
        (str, [1.5, True], "text"),
        (Literal["a", "b"] | None, ["c"], "a or b"),
        (bool | list[int], [[1, "2"]], "true or false, or a list, each item a whole number"),
    ],
)
def test_what_is_refused_without_showing_it(annotation, values, wanted):
    for value in values:
        with pytest.raises(UserError, match=f"^key must be {wanted}$"):
            checked({"key": value}, {"key": annotation})


def test_a_misspelt_key_is_named_before_the_missing_one():
    with pytest.raises(UserError, match=r"unknown key 'modle'; did you mean model\?"):
        checked({"modle": None}, {"model": str}, ["model"])
    with pytest.raises(UserError, match="model is missing"):
        checked({"model": None}, {"model": str}, ["model"])
