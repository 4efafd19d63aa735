"""The API reference is generated from docstrings, so each public one must be complete."""

import inspect
import re
from annotationlib import Format
from functools import cached_property
from pathlib import Path

import pytest

import ratefit as rf
from ratefit.api.presented import _INTERNAL_ATTRIBUTES
from ratefit.presentation.plots.accessor import Plots

REFERENCE = (Path(__file__).parents[1] / "docs" / "reference.md").read_text(encoding="utf-8")


def list_public_members(owner):
    names = getattr(owner, "__all__", None) or dir(owner)
    members = {name: getattr(owner, name) for name in names if not name.startswith("_")}
    return {name: member for name, member in members.items() if name not in _INTERNAL_ATTRIBUTES}


def find_omissions(function):
    docstring = inspect.getdoc(function) or ""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    names = [name for name in signature.parameters if name not in ("self", "result")]
    omissions = [name for name in names if not re.search(rf"^ +\**{name}:", docstring, re.MULTILINE)]
    if signature.return_annotation != "None" and not re.search("^(Returns|Yields):", docstring, re.MULTILINE):
        omissions.append("Returns")
    return omissions


def assert_functions_are_documented(owner):
    omissions = {
        name: find_omissions(member)
        for name, member in list_public_members(owner).items()
        if inspect.isfunction(member) and member.__module__.startswith("ratefit")
    }
    assert omissions
    assert {name: missing for name, missing in omissions.items() if missing} == {}


@pytest.mark.parametrize(
    "owner",
    [rf, rf.Fit, rf.Posterior, Plots, rf.plot, rf.priors, rf.datasets],
    ids=lambda owner: owner.__name__,
)
def test_docstrings_name_each_parameter_and_the_return_value(owner):
    assert_functions_are_documented(owner)


def test_the_estimator_is_documented():
    pytest.importorskip("sklearn")
    for name in ("fit", "predict", "score"):
        assert find_omissions(getattr(rf.RateRegressor, name)) == []
    assert [
        name for name in rf.RateRegressor("~ x").get_params() if f"{name}:" not in rf.RateRegressor.__doc__
    ] == []


@pytest.mark.parametrize("owner", [rf.Fit, rf.Posterior])
def test_properties_have_docstrings(owner):
    members = list_public_members(owner)
    properties = [name for name, member in members.items() if isinstance(member, property | cached_property)]
    assert "coef" in properties
    assert [name for name in properties if not members[name].__doc__] == []


def test_the_reference_has_every_plot_and_filters_internal_attributes():
    assert [name for name in list_public_members(Plots) if f"### `plot.{name}`" not in REFERENCE] == []
    configuration = (Path(__file__).parents[1] / "zensical.toml").read_text(encoding="utf-8")
    assert [name for name in _INTERNAL_ATTRIBUTES if not re.search(rf"[(|]{name}[|)]", configuration)] == []
