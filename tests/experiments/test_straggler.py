import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssp_coll import UsageError
from ssp_coll.experiments import Setting, Straggler


def slow_clocks(spec, rank, seed=0, clocks=12):
    delay = Straggler.parse(spec).delay
    return {c for c in range(clocks) if delay(seed=seed, rank=rank, size=4, clock=c)}


def test_fixed_and_rotating_stragglers_slow_one_rank_at_a_time():
    assert Straggler.parse("fixed:2:2.5").delay(seed=0, rank=2, size=4, clock=7) == 0.0025
    assert slow_clocks("fixed:2:5", rank=1) == set()
    assert slow_clocks("rotate:5", rank=1) == {1, 5, 9}


def test_random_sleeps_repeat_and_are_independent_across_ranks_and_seeds():
    first, again, other_rank, other_seed = (
        slow_clocks("random:0.1:10", rank, seed, 20_000)
        for rank, seed in ((0, 0), (0, 0), (1, 0), (0, 1))
    )
    assert first == again
    assert len(first) == pytest.approx(2000, rel=0.08)
    assert len(first & other_rank) == pytest.approx(200, rel=0.25)
    assert len(first & other_seed) == pytest.approx(200, rel=0.25)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.floats(0, 1), st.floats(0, 1e6))
def test_a_straggler_survives_being_written_as_text(probability, milliseconds):
    straggler = Straggler.parse(f"random:{probability}:{milliseconds}")
    assert Straggler.parse(str(straggler)) == straggler


@pytest.mark.parametrize(
    "spec", ["", "slow:1", "random:10", "random:1.5:10", "fixed:-1:5", "rotate:nan", "rotate:5ms"]
)
def test_a_bad_straggler_is_refused_with_the_spellings(spec):
    with pytest.raises(UsageError, match="random:PROB:MS"):
        Straggler.parse(spec)


def test_a_straggler_outside_the_job_is_refused():
    with pytest.raises(UsageError, match="last rank is 3"):
        Setting(ranks=4, straggler=Straggler.parse("fixed:4:1"))
