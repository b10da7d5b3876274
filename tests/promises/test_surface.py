"""A program or script written against 7e9b956 keeps working. Additions are free."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from promises import surface
from ssp_coll._common.settings import load_settings
from support.manual_job import free_port
from support.ssp_run import ssp_run

PINNED = json.loads((Path(__file__).parent / "7e9b956/surface.json").read_text())

# Defaults that may be spelled in a second way. None still means SSP_TIMEOUT, or else 300 s.
RESPELLED = {"timeout=300.0": "timeout=None"}
# Without --lr, mf may choose the step size.
DEFAULT_MAY_GO = {"ssp-run mf train --lr", "ssp-run mf compare --lr"}


def parameter_breaks(old, new):
    def positional(words):
        return words[: next((i for i, word in enumerate(words) if word[0] == "*"), None)]

    def kept(word):
        """A required parameter may gain a default."""
        spellings = (word, RESPELLED.get(word))
        return [w for w in new if w in spellings or w.startswith(f"{word}=")]

    yield from (f"{word} is gone or changed" for word in old if word != "*" and not kept(word))
    for place, word in enumerate(positional(old)):
        if kept(word) and positional(new)[place : place + 1] != kept(word):
            yield f"{word} has moved"
    for word in new if old else ():
        if "=" not in word and word[0] != "*" and word not in old:
            yield f"{word} is now required"


def name_breaks(old, new):
    yield from parameter_breaks(old["parameters"], new["parameters"])
    for member, parameters in old.get("members", {}).items():
        if member not in new["members"]:
            yield f"{member} is gone"
        elif parameters is not None:
            breaks = parameter_breaks(parameters, new["members"][member] or [])
            yield from (f"{member}: {text}" for text in breaks)
    yield from (f"it is no {base}" for base in old.get("bases", ()) if base not in new["bases"])
    # A longer tuple would break unpacking.
    for key in ("tuple_fields", "dataclass"):
        if old.get(key) and old[key] != new[key]:
            yield f"{key} is now {new[key]}"


def flag_breaks(old, new):
    (low, high), (new_low, new_high) = old["range"], new["range"]
    broken = {
        "default": new["default"] != old["default"],
        "required": new["required"] > old["required"],
        "takes_value": new["takes_value"] != old["takes_value"],
        "repeats": new["repeats"] < old["repeats"],
        "choices": new["choices"] and not set() < set(old["choices"]) <= set(new["choices"]),
        "range": (new_low is not None and (low is None or new_low > low))
        or (new_high is not None and (high is None or new_high < high)),
    }
    return [f"{key} was {old[key]} and is {new[key]}" for key in broken if broken[key]]


def breaks(old, new):
    for key, entry in old.items():
        if key not in new:
            found = ["it is gone"]
        elif key.startswith("ssp_coll"):
            found = name_breaks(entry, new[key])
        elif key.startswith("ssp-run"):
            absent = key in DEFAULT_MAY_GO and new[key]["default"] is None
            found = flag_breaks(entry | {"default": None} if absent else entry, new[key])
        else:
            found = [f"it is now {new[key]}"] * (new[key] != entry)
        yield from (f"{key}: {text}" for text in found)
    old_commands = {key.rpartition(" -")[0] for key in old}
    for key in new.keys() - old.keys():
        if new[key].get("required") and key.rpartition(" -")[0] in old_commands:
            yield f"{key}: it is new and required"


def test_names_signatures_flags_and_error_codes_still_hold():
    pytest.importorskip("torch")
    assert list(breaks(PINNED, surface.describe())) == []


@pytest.mark.parametrize(
    ("before", "after", "compatible"),
    [
        ('"x", "root=0"]', '"x", "root=0", "*", "tag=None"]', True),
        ('"x", "name", "*"', '"x", "name=None", "*"', True),
        ('"timeout=300.0"', '"timeout=None"', True),
        ('"cpu", "cuda"]', '"cpu", "cuda", "rocm"]', True),
        ('"x", "root=0"]', '"x", "root=0", "*", "tag"]', False),
        ('"x", "root=0"]', '"x", "*", "root=0"]', False),
        ('"x", "root=0"]', '"x", "root=1"]', False),
        ('"x", "name", "*"', '"name", "x", "*"', False),
        ('"x", "name", "*"', '"array", "name", "*"', False),
        ('"timeout=300.0"', '"timeout=60.0"', False),
        ('"local_rank"', '"host_rank"', False),
        ('"ValueError", ', "", False),
        ('"seconds", "value"], "dataclass"', '"seconds", "value", "unit"], "dataclass"', False),
        ('"ssp_coll.flush_all"', '"ssp_coll.drain"', False),
        ("--warmup_iters", "--warmup", False),
        ('"128M"', '"64M"', False),
        ('"cpu", "cuda"]', '"cpu"]', False),
        ("[1, 2048]", "[1, 1024]", False),
        ('"a peer"', '"a limit"', False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(before, after, compatible):
    text = json.dumps(PINNED)
    assert before in text
    assert (not list(breaks(PINNED, json.loads(text.replace(before, after))))) == compatible


@pytest.mark.parametrize(
    ("variable", "default", "others"),
    [
        ("SSP_TRANSPORT", "auto", "shm verbs tcp"),
        ("SSP_TIMEOUT", "", "0.5"),
        ("SSP_SOCKET_IFNAME", "", "eth0 eth0,ib0"),
        ("SSP_TOPOLOGY", "", "cluster.toml"),
        ("SSP_TRACE", "", "traces"),
        ("SSP_LATENCY_MS", "0", "0.5"),
        ("SSP_GPUDIRECT", "auto", "require off"),
        ("SSP_IB_DEVICE", "", "mlx5_0 a,b,c,d"),
        ("SSP_IB_PORT", "", "1 2"),
        ("SSP_IB_GID_INDEX", "", "0 3"),
        ("SSP_IB_SL", "0", "15"),
        ("SSP_IB_TRAFFIC_CLASS", "0", "255"),
        ("SSP_IB_QPS", "2", "1 8"),
        ("SSP_IB_INLINE", "1", "0"),
        ("SSP_IB_SIGNAL_EVERY", "64", "1 128"),
        ("SSP_IB_POLL_BATCH", "32", "1 256"),
        ("SSP_NUMA_BIND", "1", "0"),
    ],
)
def test_a_setting_keeps_its_name_default_and_values(variable, default, others):
    assert load_settings({variable: default}) == load_settings({})
    for value in others.split():
        assert load_settings({variable: value}) != load_settings({})


def test_four_variables_place_a_rank_in_a_job():
    job = {"SSP_WORLD_SIZE": "2", "SSP_RENDEZVOUS": f"127.0.0.1:{free_port()}"}
    job["SSP_SECRET"] = os.urandom(8).hex()
    program = "import ssp_coll; c = ssp_coll.init(timeout=60); print(c.rank, c.size)"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", program],
            env=os.environ | job | {"SSP_RANK": rank},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    assert [rank.communicate()[0] for rank in ranks] == [b"0 2\n", b"1 2\n"]


def test_the_local_launcher_sets_the_variables_of_torchrun(tmp_path):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]
    (tmp_path / "show.py").write_text(f"import os; print(*map(os.getenv, {names}))")
    lines = ssp_run("-n", 2, tmp_path / "show.py").stdout.splitlines()
    assert sorted(lines) == ["[0] 0 0 2 2", "[1] 1 1 2 2"]
