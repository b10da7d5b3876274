"""`ssp-run explain`, and the page docs/errors.md that says the same."""

from __future__ import annotations

import textwrap

import click

from ssp_coll._errors.catalogue import CATALOGUE, CATEGORIES, Entry

_INTRODUCTION = """\
# Errors

<!-- Made by: python -m ssp_coll._tools.cli.explain > docs/errors.md -->

Every error derives from `ssp_coll.SspError`. Its `.code` never changes meaning, `.category` says
where the fault lies, `.ranks` are the ranks concerned, and `.fix` says what to do.
`ssp-run explain` takes a code or an exception's name, and prints its entries of this page.
[Faults](faults.md) says when each is raised.
"""


@click.command()
@click.argument("code", required=False, metavar="[CODE | EXCEPTION]")
def explain(code: str | None) -> None:
    """Say what an error code or an exception means and what to do, or list all codes."""
    if code is None:
        for listed in CATALOGUE.values():
            click.echo(f"{listed.code}  {listed.category:<12}  {listed.title}")
        return
    word = code.strip("[]:").upper().removeprefix("SSP_COLL.")
    entries = [
        entry
        for entry in CATALOGUE.values()
        if word in (entry.code, entry.code[1:], entry.exception.upper())
    ]
    if not entries:
        raise click.UsageError(
            f"There is no error code or exception {code!r}. `ssp-run explain` lists the codes."
        )
    for entry in entries:
        if entry is not entries[0]:
            click.echo()
        _show(entry)


def _show(entry: Entry) -> None:
    click.echo(f"{entry.code}: {entry.title}\n")
    for label, text in (
        ("Raised as", f"ssp_coll.{entry.exception}"),
        ("Category", entry.category),
        ("Cause", entry.cause),
        ("Fix", entry.fix),
    ):
        indent = f"{label + ':':<11}"
        click.echo(textwrap.fill(text, 79, initial_indent=indent, subsequent_indent=" " * 11))


def errors_page() -> str:
    sections = [_INTRODUCTION]
    for category in CATEGORIES.values():
        rows = [_row(entry) for entry in CATALOGUE.values() if entry.category == category]
        header = (
            f"## {category.capitalize()}\n\n| code | exception | cause | fix |\n|---|---|---|---|\n"
        )
        sections.append(header + "".join(rows))
    return "\n".join(sections)


def _row(entry: Entry) -> str:
    cells = (entry.code, f"`{entry.exception}`", f"**{entry.title}.** {entry.cause}", entry.fix)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


if __name__ == "__main__":
    click.echo(errors_page(), nl=False)
