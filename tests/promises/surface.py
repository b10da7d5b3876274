"""Describes what programs and scripts can rely on. As a script, it prints that as JSON."""

import dataclasses
import importlib
import inspect
import json
import re
from importlib.metadata import entry_points

import click
from click.testing import CliRunner

MODULES = ("ssp_coll", "ssp_coll.torch", "ssp_coll.launch", "ssp_coll.experiments")
MADE_FOR_USERS = {"Communicator", "Request", "Straggler"}
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__len__", "__iter__", "__getitem__"}


def parameters(function):
    """Each as it is written, without its type. `/name` is positional only."""
    signature = inspect.signature(function)
    words = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        unnamed = "/" if parameter.kind is parameter.POSITIONAL_ONLY else ""
        words.append(unnamed + str(parameter.replace(annotation=parameter.empty)))
    return words


def describe_class(cls):
    members = {}
    for owner in reversed([base for base in cls.__mro__ if base.__module__.startswith("ssp_coll")]):
        for name in [*inspect.get_annotations(owner), *vars(owner)]:
            if name in PROTOCOLS:
                members[name] = None
            elif not name.startswith("_"):
                member = getattr(cls, name, None)
                members[name] = parameters(member) if callable(member) else None
    made_by_users = cls.__name__ not in MADE_FOR_USERS and not issubclass(cls, Warning)
    return {
        "bases": [base.__name__ for base in cls.__mro__[1:] if "._" not in base.__module__],
        "parameters": parameters(cls) if made_by_users else [],
        "members": members,
        "tuple_fields": list(getattr(cls, "_fields", ())),
        "dataclass": dataclasses.is_dataclass(cls),
    }


def names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = (
                describe_class(value)
                if inspect.isclass(value)
                else {"parameters": parameters(value) if callable(value) else []}
            )
    return found


def describe_flag(parameter, context):
    default = parameter.get_default(context)
    given = isinstance(default, str | int | float | list | tuple) and default not in ([], ())
    return {
        "default": json.loads(json.dumps(default)) if given and default is not False else None,
        "required": parameter.required,
        "takes_value": not getattr(parameter, "is_flag", False),
        "repeats": parameter.multiple or parameter.nargs == -1,
        "choices": list(getattr(parameter.type, "choices", ())),
        "range": [getattr(parameter.type, end, None) for end in ("min", "max")],
    }


def describe_command(command, context):
    flags, arguments = {}, 0
    for parameter in command.params:
        spellings = [*parameter.opts, *parameter.secondary_opts]
        if isinstance(parameter, click.Argument):
            arguments += 1
            spellings = [f"argument {arguments}"]
        flags |= dict.fromkeys(spellings, describe_flag(parameter, context))
    return flags


def ssp_run_command():
    return entry_points(group="console_scripts")["ssp-run"].load()


def flags():
    main = ssp_run_command()
    launching = main.make_context("ssp-run", ["-n", "1", "script.py"], resilient_parsing=True)
    found = {"ssp-run SCRIPT": describe_command(launching.command, launching)}

    def visit(words, command):
        context = click.Context(command)
        found[words] = describe_command(command, context)
        for name in command.list_commands(context) if isinstance(command, click.Group) else ():
            visit(f"{words} {name}", command.get_command(context, name))

    visit("ssp-run", main)
    return {f"{words} {flag}": entry for words in found for flag, entry in found[words].items()}


def error_codes():
    def explain(*words):
        return CliRunner().invoke(ssp_run_command(), ["explain", *words]).output

    return {
        code: dict(re.findall(r"^(Raised as|Category): +(.*)", explain(code), re.MULTILINE))
        for code in re.findall(r"^E\d+", explain(), re.MULTILINE)
    }


def describe():
    """A flat table, with an entry for each name, flag and error code."""
    return names() | flags() | error_codes()


if __name__ == "__main__":
    entries = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in describe().items())
    print("{", ",\n".join(entries), "}", sep="\n")
