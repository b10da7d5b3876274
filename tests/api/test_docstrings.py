"""What `help()` shows for the public names."""

import dataclasses
import inspect
import re

import pytest

import ssp_coll

PUBLIC = {name: getattr(ssp_coll, name) for name in ssp_coll.__all__}
MEMBERS = {
    f"{name}.{attribute}": member
    for name, cls in PUBLIC.items()
    if inspect.isclass(cls)
    for attribute, member in vars(cls).items()
    if not attribute.startswith("_") and (callable(member) or isinstance(member, property))
}
FUNCTIONS = {name: thing for name, thing in (PUBLIC | MEMBERS).items() if inspect.isroutine(thing)}
MADE_BY_USERS = {name: PUBLIC[name] for name in ("Table", "WeakAllreduce")}


def entries(thing, heading):
    section = re.search(rf"^{heading}:\n((?: .*\n?)+)", inspect.getdoc(thing), re.MULTILINE)
    return re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else []


def test_everything_public_has_a_docstring():
    assert [name for name, thing in (PUBLIC | MEMBERS).items() if not thing.__doc__] == []


@pytest.mark.parametrize("name", FUNCTIONS | MADE_BY_USERS)
def test_a_docstring_gives_each_parameter_and_real_errors(name):
    thing = (FUNCTIONS | MADE_BY_USERS)[name]
    parameters = [each for each in inspect.signature(thing).parameters if each != "self"]
    assert entries(thing, "Args") == parameters
    assert set(entries(thing, "Raises")) <= {*PUBLIC, "SystemExit"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_gives_the_result_if_there_is_one(name):
    function = FUNCTIONS[name]
    has_result = inspect.signature(function).return_annotation != "None"
    assert ("\nReturns:\n" in inspect.getdoc(function)) == has_result


def test_fields_and_attributes_are_documented():
    fields = [field.name for field in dataclasses.fields(ssp_coll.Stats)]
    assert entries(ssp_coll.Stats, "Attributes") == fields
    assert entries(ssp_coll.SspError, "Attributes") == list(vars(ssp_coll.SspError("")))
