"""The state that a rank prints, and the timeline."""

import json
import re
import signal

from support.faults import die, settle, shm_and_tcp, steps, wait_until
from support.ranks import Job
from support.streams import hold_gil


def has_line(text, *patterns):
    return any(all(re.search(p, line) for p in patterns) for line in text.splitlines())


def shows_the_wait(text):
    return has_line(text, "weights", r"\b4[12]\b", r"ranks? (1, )?2\b") and has_line(
        text, "loss", r"\b17\b"
    )


def be_busy(comm):
    while True:
        hold_gil(1000)


def leave_rank_2_behind(job):
    job.run(steps, 17, "loss")
    job.run(steps, 41, "weights")
    job.submit(steps, 1, "weights", ranks=[0, 1])
    settle()


@shm_and_tcp
def test_sigusr1_prints_the_state_and_disturbs_nothing(transport):
    with Job(3, transport=transport) as job:
        leave_rank_2_behind(job)

        def asked_and_answered():
            job.signal(0, signal.SIGUSR1)
            settle()
            return shows_the_wait(job.output(0))

        wait_until(asked_and_answered, 20)
        job.submit(steps, 1, "weights", ranks=[2])
        assert job.values() == [3, 3, 3]


def test_sigusr1_is_answered_by_a_rank_that_is_stuck_in_its_own_code():
    with Job(2) as job:
        job.run(steps, 17, "loss")
        job.submit(be_busy, ranks=[1])
        settle()
        job.signal(1, signal.SIGUSR1)
        wait_until(lambda: has_line(job.output(1), "loss", r"\b17\b"), 20)


@shm_and_tcp
def test_fatal_error_prints_the_state(transport):
    with Job(3, transport=transport) as job:
        leave_rank_2_behind(job)
        job.submit(die, "kill", ranks=[2])
        job.outcomes([0, 1])
        assert has_line(job.output(0), "weights", r"\b4[12]\b")
        assert has_line(job.output(0), "loss", r"\b17\b")


@shm_and_tcp
def test_trace_is_one_timeline_of_all_ranks(transport, tmp_path):
    name = 'say "step"\\'
    with Job(3, transport=transport, launcher="ssp-run", flags=["--trace", tmp_path]) as job:
        job.run(steps, 9, name)
        job.end()
        assert job.statuses() == [0]
    [timeline] = tmp_path.glob("*.json")
    spans = {}
    for event in json.loads(timeline.read_text())["traceEvents"]:
        if event["ph"] == "X" and name in event["name"]:
            spans.setdefault(event["pid"], []).append((event["ts"], event["ts"] + event["dur"]))
    assert len(spans) == 3 and all(len(of_rank) >= 9 for of_rank in spans.values())
    # At staleness 0 no rank can finish before every rank has begun, so one clock must show that.
    begun = max(min(start for start, _ in of_rank) for of_rank in spans.values())
    assert all(max(end for _, end in of_rank) > begun for of_rank in spans.values())
