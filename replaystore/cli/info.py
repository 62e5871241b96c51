"""`replaystore info`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from replaystore.cli._options import open_stores, stores
from replaystore.cli._output import console, number, table, text

if TYPE_CHECKING:
    from replaystore.report.health import Health
    from replaystore.views.overview import Overview, Spread

_MAX_CHARACTERS = 600  # of a text from the store; --json prints all of it


@click.command("info")
@stores()
@click.option("--scan/--no-scan", default=None, help="Count NaN and infinite values.  [default: unless STORE is a URL]")
@click.option("--card", "as_card", is_flag=True, help="Print the dataset card, as Markdown for a README.md.")
@click.option("--check", is_flag=True, help="Run the health checks too, and exit with 1 on an error or a warning.")
@click.option("--json", "as_json", is_flag=True, help="Print the facts as JSON.")
def command(store: Sequence[str], scan: bool | None, as_card: bool, check: bool, as_json: bool) -> None:
    """Show what a store holds: episodes, splits and fields. Several stores are shown as one.

    Storage is marked lossy if that was asked for; bytes kept from a source are not marked. Only --check decodes frames.
    With --check --json, each of "findings" has a check, severity, field, message, advice, command and ids. For idle,
    "keep" has the start and stop to trim each id to.
    """
    from replaystore.dataset import view_of
    from replaystore.dataset.takes import warn_of_takes_left_out
    from replaystore.report import health
    from replaystore.transfer.card import card
    from replaystore.views.overview import Overview

    if as_card and as_json:
        raise click.UsageError("--card prints Markdown, and --json prints JSON. Give only one.")
    if as_card and check:
        raise click.UsageError("--card prints the card alone. Run --check by itself.")
    if as_card and len(store) > 1:
        raise click.UsageError("--card describes one store. Join these first, with `replaystore merge`.")
    data = open_stores(store)
    view = view_of(data)
    warn_of_takes_left_out(view)
    facts = Overview(view, scan=scan)
    checked = health.check(data) if check else None
    if as_card:
        click.echo(card(view, view.location if "://" in view.location else store[0], facts.bytes_on_disk), nl=False)
    elif as_json:
        click.echo(json.dumps(facts.to_dict() | (checked.to_dict() if checked else {}), indent=2, allow_nan=False))
    else:
        _show_overview(facts)
        if checked:
            _show_health(checked)
    if checked and not checked.ok:
        raise SystemExit(1)


def _show_health(health: "Health") -> None:
    from replaystore.report.health import CHECKS

    screen = console()
    styles = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
    for finding in health.findings:
        heading = f": {finding.title}" + (f" in {finding.field}" if finding.field else "")
        screen.print("\n", text(finding.severity, styles[finding.severity]), text(heading, "bold"), sep="")
        for line in (finding.message, finding.episodes + ".", finding.advice):
            screen.print(Padding.indent(text(line), 2))
        if finding.command:
            screen.print(text("  " + finding.command, "cyan"), soft_wrap=True)  # unbroken, so that it can be pasted
    screen.print()
    for name, reason in health.not_checked.items():
        screen.print(text(f"Not checked: {CHECKS[name].lower()}, since {reason}.", "dim"))
    for name, share in health.sampled.items():
        screen.print(text(f"Sampled: {100 * share:.3g}% of the frames of {name} were decoded and checked.", "dim"))
    screen.print(text(health.verdict + ".", "bold green" if health.ok else "bold red"))


def _show_overview(facts: "Overview") -> None:
    from replaystore.schema import dtype_name
    from replaystore.views.overview import column_names, episode_shape, storage_label

    summary = Table.grid("", "", padding=(0, 2))
    summary.columns[1].overflow = "fold"
    for label, value in _summary(facts).items():
        summary.add_row(text(label, "cyan"), text(_truncate(value)))
    splits = [(name, f"{s.episodes:,}", f"{s.steps:,}", number(s.mean_return)) for name, s in facts.splits.items()]
    fields: list[tuple[str | Text, ...]] = []
    columns = []
    for name, field in facts.view.fields.items():
        count = facts.nonfinite[name]
        nonfinite = text("-" if count is None else f"{count:,}", "bold red" if count else "")
        sizes = [
            "-" if size is None else decimal(size) for size in (facts.field_bytes(name), facts.decoded_bytes(name))
        ]
        storage = storage_label(facts.view, field)
        fields.append((name, f"[{episode_shape(field)}]", dtype_name(field.dtype), storage, *sizes, nonfinite))
        if names := column_names(facts.view.attrs, field):
            columns.append((name, _truncate(", ".join(names))))

    screen = console()
    screen.print(text(facts.view.location, "bold"), soft_wrap=True)
    screen.print(summary)
    if fields:
        screen.print("", table(["split"], ["episodes", "steps", "mean return"], splits))
        screen.print("", table(["field", "shape", "dtype", "storage"], ["stored", "decoded", "non-finite"], fields))
    if columns:
        screen.print("", table(["field", "columns"], [], columns))
    if None in facts.nonfinite.values():
        screen.print("\nNon-finite values were not counted; --scan counts them.")


def _summary(facts: "Overview") -> dict[str, str]:
    from replaystore.views.overview import METADATA_EPISODES

    among = f" in the first {METADATA_EPISODES:,}" if facts.episodes > METADATA_EPISODES else ""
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
        "length": _format_spread(facts.lengths),
        "return": _format_spread(facts.returns),
        "metadata" + among: ", ".join(facts.metadata_keys),
        "tasks" + among: "; ".join(f"{' '.join(task.split())} ({count:,})" for task, count in facts.tasks.items()),
        "size": None if facts.bytes_on_disk is None else decimal(facts.bytes_on_disk),
        "saved stats": ", ".join(facts.view.statistics_names),
        "version": str(facts.view.version),
        "fingerprint": facts.view.fingerprint,
    }
    return {label: value for label, value in lines.items() if value}


def _format_spread(spread: "Spread | None") -> str | None:
    if spread is None:
        return None
    if spread.min == spread.max:
        return number(spread.min)
    return ", ".join(f"{name} {number(value)}" for name, value in vars(spread).items())


def _truncate(value: str) -> str:
    return value if len(value) <= _MAX_CHARACTERS else value[:_MAX_CHARACTERS] + "..."
