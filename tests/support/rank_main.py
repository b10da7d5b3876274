"""A rank of a `support.ranks.Job`: it runs the functions that the test sends, until told to end."""

import functools
import importlib.util
import inspect
import os
import signal
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Client
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])


@functools.cache
def load(path):
    name = "on_rank_" + Path(path).stem
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def attempt(function, /, *args, **kwargs):
    """The fields of an Outcome."""
    fields = {"warnings": [], "began": time.monotonic()}
    warnings.showwarning = lambda warning, *_: fields["warnings"].append(
        (time.monotonic(), warning)
    )
    try:
        fields["value"] = function(*args, **kwargs)
    except SystemExit:
        raise
    except BaseException as error:
        if type(error).__name__ == "Uncaught":
            raise
        fields["finished"] = time.monotonic()
        portable = isinstance(error, (Exception, KeyboardInterrupt))  # pytest's own do not pickle
        fields["error"] = error if portable else AssertionError(repr(error))
        fields["traceback"] = traceback.format_exc()
    return {"finished": time.monotonic(), **fields}


def main():
    import ssp_coll

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    warnings.simplefilter("always", ssp_coll.SspWarning)
    rank = next(int(os.environ[v]) for v in ("SSP_RANK", "PMI_RANK", "RANK") if v in os.environ)
    with Client(sys.argv[1]) as test:
        test.send((rank, os.getpid()))
        init_options = test.recv()
        first_argument = rank if init_options is None else ssp_coll.init(**init_options)
        test.send({})
        while command := test.recv():
            path, name, args, kwargs = command
            function = inspect.unwrap(getattr(load(path), name))
            test.send(attempt(function, first_argument, *args, **kwargs))


if __name__ == "__main__":
    main()
