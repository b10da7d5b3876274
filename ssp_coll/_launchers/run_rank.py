"""Runs a rank's program as `python` would, and notes how it ends.

    python run_rank.py (SCRIPT.py | -m MODULE | -c CODE) [ARGS]...

It is started by its path and imports nothing of the package, since a program may set variables
that NumPy reads on import. `_runtime.at_exit` finds it in `sys.modules` as `ssp_run_rank`.
"""

import os
import sys

ending: BaseException | None = None
"""What the program ended on, once it has."""


def _run_program() -> None:
    # runpy's public functions take __main__ away again when the program returns, though its
    # threads and atexit handlers may still pickle what it defined.
    main = type(sys)("__main__")
    vars(main).update(__builtins__=__builtins__, __annotations__={})
    sys.modules["ssp_run_rank"], sys.modules["__main__"] = sys.modules["__main__"], main
    sys.orig_argv.remove(sys.argv.pop(0))

    if sys.argv[0] == "-m":
        _put_first_on_path(os.getcwd())  # noqa: PTH109
        import runpy

        runpy._run_module_as_main(sys.argv.pop(1))  # type: ignore[attr-defined]
    elif sys.argv[0] == "-c":
        _put_first_on_path("")
        main.__loader__ = sys.__loader__
        exec(compile(sys.argv.pop(1), "<string>", "exec"), vars(main))
    else:
        path = os.path.join(os.getcwd(), sys.argv[0])  # noqa: PTH109, PTH118
        _put_first_on_path(os.path.dirname(os.path.realpath(path)))  # noqa: PTH120
        loader = type(__loader__)("__main__", path)  # type: ignore[name-defined]
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec"), vars(main))


def _set_torch_variables() -> None:
    """Under srun or mpiexec, sets what the local launcher and torchrun do."""
    if not (place := os.environ.pop("SSP_RUN_TORCH", "")):
        return
    host, port, size = place.split(" ")
    if not host:
        import re

        nodes = _first_of("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")  # such as a[01-04,07],b1
        host = re.sub(r"\[(\d+).*?\]", r"\1", nodes).partition(",")[0]
    rank = _first_of("SSP_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "SLURM_PROCID")
    local_rank = _first_of("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    if host and rank and local_rank:
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=port, WORLD_SIZE=size)
        os.environ.update(RANK=rank, LOCAL_RANK=local_rank)


def _first_of(*variables: str) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")


def _put_first_on_path(directory: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = directory


def _hide_from_traceback() -> None:
    """Takes this file's frames out of the traceback that the interpreter is about to print."""
    print_exception = sys.excepthook

    def hook(kind, error, traceback):  # type: ignore[no-untyped-def]
        sys.excepthook = print_exception
        while traceback and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        print_exception(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = hook


def _describe(error: BaseException | None) -> str:
    """In one line, or nothing if the program gave no reason."""
    if error is None:
        return ""
    if isinstance(error, SystemExit):
        bare = error.code is None or isinstance(error.code, int)
        return _describe(error.__context__) if bare else str(error.code).strip().partition("\n")[0]
    kind, text = type(error), str(error).partition("\n")[0]
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return module + kind.__qualname__ + (f": {text}" if text else "")


def _tell_launcher(error: BaseException) -> None:
    """Posts a note on the local launcher's `LauncherLog`."""
    descriptor, inode = map(int, os.environ["SSP_RUN_LOG"].split(":"))
    if os.fstat(descriptor).st_ino == inode:
        import json

        note = {"pid": os.getpid(), "reason": _describe(error)[:1000]}
        os.write(descriptor, json.dumps(note).encode() + b"\n")


if __name__ == "__main__":
    try:
        _set_torch_variables()
        _run_program()
        ending = SystemExit(0)
    except BaseException as error:
        if isinstance(error, SystemExit):
            ending = SystemExit(error.code)  # Without the traceback, which keeps locals alive.
        else:
            ending = error
            _hide_from_traceback()
        try:  # noqa: SIM105
            _tell_launcher(error)
        except Exception:  # There is no log, or the error cannot be put into words.
            pass
        raise
