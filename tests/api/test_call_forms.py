"""The two calls are native, and behave as Python's own functions and objects do."""

import inspect
import pickle
import sys
from unittest import mock

import numpy as np
import pytest

import ssp_coll
from ssp_coll import WeakAllreduce, weak_allreduce
from support.ranks import on_ranks


def python_frames_in(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]


def test_the_function_has_its_signature_and_manual():
    assert str(inspect.signature(weak_allreduce)) == (
        "(x, name, *, staleness=0, max_staleness=16, op='sum', delivery=None, algorithm='auto', "
        "compression=None, out=None, comm=None)"
    )
    assert weak_allreduce.__doc__.startswith("Reduces `x` over all ranks")
    assert pickle.loads(pickle.dumps(weak_allreduce)) is weak_allreduce


@on_ranks(1)
def test_a_repeated_call_by_name_needs_no_python(comm, name):
    x, out = np.arange(3.0), np.empty(3)
    weak_allreduce(x, name, staleness=1000, op="max", delivery="latest")
    equal_terms = {"staleness": int("1000"), "op": "MAX".lower(), "delivery": "latest"}
    for call in (
        lambda: weak_allreduce(x, name, **equal_terms, out=out),
        lambda: weak_allreduce(x, name=name, out=out, comm=comm, **equal_terms),
        lambda: weak_allreduce(name=name, x=x, algorithm="auto", out=out, **equal_terms),
    ):
        x[:] += 1
        assert python_frames_in(call) == []
        assert np.array_equal(out, x)


@on_ranks(1)
def test_odd_calls_of_a_known_name(comm, name):
    x = np.ones(3)
    weak_allreduce(x, name)
    for call in (
        lambda: weak_allreduce(x),
        lambda: weak_allreduce(name=name),
        lambda: weak_allreduce(x, name, x),
        lambda: weak_allreduce(x, name, x=x),
        lambda: weak_allreduce(x, name, output=x),
    ):
        with pytest.raises(TypeError, match="weak_allreduce"):
            call()
    for change in ({"name": [name]}, {"staleness": x}, {"comm": 0}, {"op": "max"}):
        with pytest.raises(ssp_coll.UsageError):
            weak_allreduce(**{"x": x, "name": name, **change})
    assert ssp_coll.stats(name).calls == 1
    out = np.empty(3)
    assert weak_allreduce(x, name, **{"OUT".lower(): out}) is out


@on_ranks(1)
def test_arguments_of_the_persistent_form(comm, name):
    reduce = WeakAllreduce(name, 3, "f8")
    x, out = np.ones(3), np.empty(3)
    assert reduce(x, out) is reduce(x, out=out) is reduce(out=out, x=x) is out
    assert reduce(**{"X".lower(): x, "OUT".lower(): out}) is out
    for call in (
        lambda: reduce(),
        lambda: reduce(out=out),
        lambda: reduce(x, out, out),
        lambda: reduce(x, x=x),
        lambda: reduce(x, out, out=out),
        lambda: reduce(x, output=out),
    ):
        with pytest.raises(TypeError, match="takes x"):
            call()
    assert reduce.clock == 4


@on_ranks(1)
def test_the_call_can_be_overridden_and_patched(comm, name):
    class Doubled(WeakAllreduce):
        def __call__(self, x, out=None):
            return 2 * super().__call__(x, out)

    assert Doubled(f"{name} doubled", (), "f8")(3.0) == 6.0
    reduce = WeakAllreduce(name, (), "f8")
    original = WeakAllreduce.__call__
    with mock.patch.object(WeakAllreduce, "__call__", lambda self, x: -original(self, x)):
        assert reduce(3.0) == -3.0
    assert reduce(3.0) == 3.0
    assert reduce.clock == 2
