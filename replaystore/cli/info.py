"""`replaystore info`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from replaystore.report.health import Health
    from replaystore.views.overview import Overview, Spread

_LONGEST = 600  # characters of a store's own text; --json has all of it


@click.command("info")
@click.argument("store")
@click.option("--scan/--no-scan", default=None, help="Count NaN and infinite values.  [default: unless STORE is a URL]")
@click.option("--card", "as_card", is_flag=True, help="Print the dataset card, as Markdown for a README.md.")
@click.option("--check", is_flag=True, help="Run the health checks too, and exit with 1 on an error or a warning.")
@click.option("--json", "as_json", is_flag=True, help="Print the facts as JSON.")
def command(store: str, scan: bool | None, as_card: bool, check: bool, as_json: bool) -> None:
    """Show what a store holds: episodes, splits and fields."""
    import replaystore as rs
    from replaystore.dataset import view_of
    from replaystore.report import health
    from replaystore.transfer.card import card
    from replaystore.views.overview import overview

    if as_card and as_json:
        raise click.UsageError("--card prints Markdown, and --json prints JSON. Give only one.")
    if as_card and check:
        raise click.UsageError("--card prints the card alone. Run --check by itself.")
    data = rs.open(store)
    facts = overview(view_of(data), scan=False if as_card else scan)
    checked = health.check(data) if check else None
    if as_card:
        click.echo(card(view_of(data), facts.store if "://" in facts.store else store, facts.bytes_on_disk), nl=False)
    elif as_json:
        click.echo(json.dumps(facts.to_dict() | (checked.to_dict() if checked else {}), indent=2, allow_nan=False))
    else:
        _show(facts)
        if checked:
            _show_health(checked)
    if checked and not checked.ok:
        raise SystemExit(1)


def _show_health(health: "Health") -> None:
    from rich.padding import Padding

    from replaystore.cli._terminal import console, text
    from replaystore.report.health import CHECKS

    screen, styles = console(), {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
    for finding in health.findings:
        heading = f": {finding.title}" + (f" in {finding.field}" if finding.field else "")
        screen.print("\n", text(finding.severity, styles[finding.severity]), text(heading, "bold"), sep="")
        for line in (finding.message, finding.episodes + ".", finding.advice):
            screen.print(Padding.indent(text(line), 2))
    screen.print()
    for name, reason in health.not_checked.items():
        screen.print(text(f"Not checked: {CHECKS[name].lower()}, since {reason}.", "dim"))
    screen.print(text(health.verdict + ".", "bold green" if health.ok else "bold red"))


def _show(facts: "Overview") -> None:
    from rich.table import Table

    from replaystore.cli._terminal import console, number, table, text

    screen = console()
    screen.print(text(facts.store, "bold"), soft_wrap=True)
    summary = Table.grid("", "", padding=(0, 2))
    summary.columns[1].overflow = "fold"
    for label, value in _summary(facts):
        summary.add_row(text(label, "cyan"), text(_shortened(value)))
    screen.print(summary)
    if not facts.fields:
        return

    splits = [(name, f"{s.episodes:,}", f"{s.steps:,}", number(s.mean_return)) for name, s in facts.splits.items()]
    screen.print("", table(["split"], ["episodes", "steps", "mean return"], splits))
    fields = [
        (
            name,
            f"[{', '.join(['T+1' if field.kind == 'state' else 'T', *map(str, field.shape)])}]",
            field.dtype,
            field.compression,
            _size(field.bytes_on_disk),
            "-" if field.nonfinite is None else text(f"{field.nonfinite:,}", "bold red" if field.nonfinite else ""),
        )
        for name, field in facts.fields.items()
    ]
    screen.print("", table(["field", "shape", "dtype", "storage"], ["size", "non-finite"], fields))
    named = [(name, _shortened(", ".join(f.column_names))) for name, f in facts.fields.items() if f.column_names]
    if named:
        screen.print("", table(["field", "columns"], [], named))
    if any(field.nonfinite is None for field in facts.fields.values()):
        screen.print("\nNon-finite values were not counted; --scan counts them.")


def _summary(facts: "Overview") -> Iterator[tuple[str, str]]:
    endings = f"{facts.terminated:,} terminated, {facts.truncated:,} truncated"
    if facts.without_last_observation:
        endings += f"; {facts.without_last_observation:,} without a last observation"
    lines = {
        "description": facts.description and " ".join(facts.description.split()),
        "environment": facts.environment,
        "license": facts.license,
        "citation": facts.citation and " ".join(facts.citation.split()),
        "episodes": f"{facts.episodes:,} ({endings})" if facts.episodes else "0",
        "steps": f"{facts.steps:,}" + (f" at {facts.fps:g} a second" if facts.fps else ""),
        "length": _spread(facts.lengths),
        "return": _spread(facts.returns),
        "size": None if facts.bytes_on_disk is None else _size(facts.bytes_on_disk),
        "saved stats": ", ".join(facts.saved_stats),
        "version": str(facts.version),
        "fingerprint": facts.fingerprint,
    }
    return ((label, value) for label, value in lines.items() if value)


def _spread(spread: "Spread | None") -> str | None:
    from replaystore.cli._terminal import number

    if spread is None:
        return None
    if spread.min == spread.max:
        return number(spread.min)
    return ", ".join(f"{name} {number(value)}" for name, value in vars(spread).items())


def _size(size: int | None) -> str:
    from rich.filesize import decimal

    return "-" if size is None else decimal(size)


def _shortened(value: str) -> str:
    return value if len(value) <= _LONGEST else value[:_LONGEST] + "..."
