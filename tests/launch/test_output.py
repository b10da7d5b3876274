import contextlib
import io
import random
import re

import pytest

from ssp_coll._launchers.output import LabelledStream, LastWords, Output


@contextlib.contextmanager
def captured():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as text:
        yield Output(tag_stdout=True), text.buffer


@pytest.mark.parametrize("seed", range(20))
def test_lines_stay_whole_however_they_are_cut_and_interleaved(seed):
    generator = random.Random(seed)
    lines = [
        [bytes(generator.choices(b"ab \xff\0", k=generator.randrange(9))) for _ in range(20)]
        for _ in range(3)
    ]
    unsent = {rank: b"\n".join(own) + b"\n" for rank, own in enumerate(lines)}
    with captured() as (output, written):
        streams = [output.stdout(rank) for rank in unsent]
        while ranks := [rank for rank, data in unsent.items() if data]:
            rank, cut = generator.choice(ranks), generator.randint(1, 12)
            streams[rank].feed(unsent[rank][:cut])
            unsent[rank] = unsent[rank][cut:]
        shown = written.getvalue().split(b"\n")
    for rank, own in enumerate(lines):
        assert [line[4:] for line in shown if line.startswith(b"[%d] " % rank)] == own


def test_a_progress_line_is_redrawn_at_once_and_gives_way_to_another_rank():
    with captured() as (output, written):
        bar, other = output.stdout(0), output.stdout(1)
        bar.feed(b"\r10%")
        bar.feed(b"\r20%")
        assert written.getvalue() == b"\r[0] 10%\r[0] 20%"
        other.feed(b"hello\r\n")
        bar.feed(b"\r30%")
        bar.finish()
        assert written.getvalue().endswith(b"20%\n[1] hello\r\n\r[0] 30%\n")


def test_labelled_fragments_are_joined_and_the_launchers_own_lines_stay_bare():
    with captured() as (output, written):
        stream = LabelledStream(re.compile(rb"<(\d+)>"), output.stdout)
        stream.feed(b"<0>a<1>x<0>b")
        stream.feed(b"c\nwarning\n<1>y")
        stream.finish()
        assert written.getvalue() == b"[0] abc\nwarning\n[1] xy\n"


def test_last_words_are_the_last_exception_and_not_what_follows_it():
    words = LastWords()
    traceback = "Traceback (most recent call last):\n  File 'x'\n{}\n"
    text = traceback.format("KeyError: 1") + traceback.format("OSError: 2") + "state of rank 0"
    for line in text.encode().splitlines():
        words.hear(line)
    assert words.exception == "OSError: 2"
