"""`replaystore convert`."""

import json
import re
import shlex
import shutil
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import click

from replaystore._progress import printable
from replaystore.cli._options import compression, scheduler
from replaystore.errors import InvalidValueError

if TYPE_CHECKING:
    from replaystore import Dataset

ALIGNMENTS = ("steps", "closing-row", "opening-row", "late-rewards")
_HEADINGS = {"found": "Found", "assumed": "Assumed", "left_out": "Left out", "warnings": "Warnings"}
_TOTALS = "{read:,} read, {stored:,} stored, {left_out:,} left out"
_MAX_FIELDS = 12


class FormatOption(click.Option):
    """`--format`. The registry imports NumPy, so it is loaded only to check a value or to show this option's help."""

    def __init__(self, *args: Any, writable: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, metavar="NAME", callback=self._check, **kwargs)
        self._writable = writable

    def _names(self) -> list[str]:
        from replaystore.formats.registry import format_names

        return format_names(writable=self._writable)

    def _check(self, ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
        return None if value is None else str(click.Choice(self._names()).convert(value, param, ctx))

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return "--format NAME", f"One of {', '.join(self._names())}. {self.help}"


def _fraction(text: str) -> float:
    try:
        return float(Fraction(text) if "/" in text else text)
    except (ValueError, ArithmeticError):
        raise click.BadParameter(f"expected a number such as 30 or 1/60, not {text!r}.") from None


@click.command("convert")
@click.argument("source")
@click.argument("store")
@click.option("--format", cls=FormatOption, help="By default it is detected.")
@click.option(
    "--column",
    "--columns",
    "columns",
    metavar="FIELD=KEYS",
    multiple=True,
    help="The columns or keys of a field: names, patterns, positions from 0 or ranges like 3:7, with commas between. "
    "FIELD may also be next_observations, episode, terminated, truncated, done (an end of either kind), first (an "
    "episode's first row), split or metadata. Without KEYS, the field or key of that name is left out.",
)
@click.option("--episode-steps", type=click.IntRange(1), metavar="N", help="A time limit that SOURCE does not record.")
@click.option(
    "--terminals",
    type=click.Choice(["terminated", "truncated"]),
    help="truncated: every end is a time limit. terminated: an end of unknown cause means that the task was over.",
)
@click.option(
    "--alignment",
    type=click.Choice(ALIGNMENTS),
    metavar="NAME",
    help="What a row holds beside its observation. steps: the action taken there and the reward that followed. "
    "closing-row: the same, but an episode's last row has neither. opening-row: the action and reward that led there. "
    "late-rewards: the action taken there and the reward that led there.",
)
@click.option(
    "--time",
    metavar="KEY",
    help="The column of numbers or dates, or DATE,TIME, to store as the field time, in seconds. KEY:UNIT states ns, "
    "us, ms, s, min, h or d, or excel or datenum for their counts of days. KEY:FORMAT states that of dates, such as "
    "%d/%m/%Y. For a ROS bag: stamp or received.",
)
@click.option("--rate", type=_fraction, metavar="HZ", help="Resample to this many steps a second, such as 30 or 1/60.")
@click.option(
    "--max-gap",
    type=float,
    metavar="SECONDS",
    help="Cut an episode where time jumps by more, or goes back. inf accepts all gaps.",
)
@click.option(
    "--missing", type=click.Choice(["keep", "cut"]), help="Keep missing values as NaN, or cut there.  [default: keep]"
)
@click.option(
    "--axes",
    type=click.Choice(["steps", "episodes,steps", "steps,episodes"]),
    help="What the first axes of the arrays count.  [default: detected]",
)
@click.option("--videos/--no-videos", default=True, help="Keep videos and pictures, or leave them out.")
@click.option("--partial", is_flag=True, help="Convert the complete episodes of an incomplete download.")
@click.option("--fill-chunks", is_flag=True, help="Read a Zarr array's missing chunks as its fill value.")
@click.option("--separator", metavar="CHAR", help="Between the cells of a CSV file, or 'tab'.  [default: detected]")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of a CSV file.  [default: detected]")
@click.option("--header", type=click.IntRange(0), metavar="LINE", help="Where a CSV file's header is; 0 for none.")
@click.option("--encoding", metavar="NAME", help="Of a CSV or JSON file.  [default: utf-8]")
@click.option("--sheet", metavar="NAME", help="The one sheet to read in an Excel workbook.")
@compression("keep stores the source's video and pictures as they are, and auto decodes them.  [default: keep]")
@click.option("--dtype", "dtypes", metavar="FIELD=TYPE", multiple=True, help="Store a field as, say, float32.")
@click.option(
    "--val-fraction", type=float, metavar="F", help="The share for val, if SOURCE has no splits.  [default: 0]"
)
@click.option("--split-seed", type=click.IntRange(0), metavar="N", help="Decides which episodes go to val.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@scheduler
def command(
    source: str, store: str, columns: Sequence[str], dtypes: Sequence[str], as_json: bool, **options: Any
) -> None:
    """Make a store from a dataset in another format.

    The format is recognised from the contents. The summary says what was found, assumed and left out. In Python,
    help(replaystore.convert) has more on each option.

    \b
    Examples:
      replaystore convert hopper_medium-v2.hdf5 hopper.zarr
      replaystore convert lerobot/pusht pusht.zarr --no-videos --val-fraction 0.1
      replaystore convert log.csv log.zarr --column 'observations=state_*' --column actions=u1,u2
      replaystore convert bags/ arm.zarr   # lists the topics, and suggests a command
    """
    options |= {"columns": _parse_pairs("--column", columns), "dtypes": _parse_pairs("--dtype", dtypes)}
    from replaystore.formats import convert

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=__name__)  # the summary prints these warnings
        try:
            data = convert(source, store, **{name: value for name, value in options.items() if value is not None})
        except InvalidValueError as error:  # fill in the paths, so that a suggested command can be pasted
            raise InvalidValueError(str(error).replace("SOURCE STORE", shlex.join([source, store]))) from error
    summary = _summary(store, data)
    click.echo(json.dumps(summary) if as_json else _as_text(summary))


def _parse_pairs(flag: str, items: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not (equals and name):
            raise click.BadParameter(f"expected FIELD=..., not {item!r}.", param_hint=flag)
        pairs[name] = f"{pairs[name]},{value}" if name in pairs else value
    return pairs


def _summary(store: str, data: "Dataset") -> dict[str, Any]:
    from replaystore.schema import dtype_name

    table = data.table()
    source = data.attrs["source"]
    total = float(table["return"].sum()) if "rewards" in data.fields else None
    return {
        "store": store,
        "format": source["format"],
        "episodes": len(data),
        "steps": data.num_steps,
        "shortest": int(data.lengths.min()),
        "longest": int(data.lengths.max()),
        "terminated": int(table["terminated"].sum()),
        "reward": total if total is not None and abs(total) < float("inf") else None,
        "splits": dict(Counter(table["split"])),
        "fields": {
            path: {"kind": f.kind, "dtype": dtype_name(f.dtype), "shape": f.shape} for path, f in data.fields.items()
        },
        **{kind: source[kind] for kind in ("rows", "keys", *_HEADINGS)},
    }


def _as_text(summary: dict[str, Any]) -> str:
    from replaystore._messages import counted
    from replaystore.formats.log import as_warning

    episodes, shortest, longest = summary["episodes"], summary["shortest"], summary["longest"]
    main_groups = {"observations": 0, "actions": 1, "rewards": 2}
    fields = sorted(summary["fields"].items(), key=lambda item: main_groups.get(item[0].split("/")[0], 3))
    shown = [f"{path} {field['dtype']}{list(field['shape']) or ''}" for path, field in fields[:_MAX_FIELDS]]
    if len(fields) > len(shown):
        shown.append(f"and {len(fields) - len(shown)} more")
    facts = {
        "Steps": f"{shortest:,}{f' to {longest:,}' if longest > shortest else ''} an episode",
        "Ends": f"{summary['terminated']:,} terminated, {episodes - summary['terminated']:,} truncated",
        "Return": None if summary["reward"] is None else f"{summary['reward'] / episodes:,.6g} on average",
        "Splits": ", ".join(f"{name} {count:,}" for name, count in summary["splits"].items()),
        "Rows": _TOTALS.format_map(summary["rows"]),
        "Keys": _TOTALS.format_map(summary["keys"]),
        "Fields": "\n".join(shown),
    }
    size = f"{counted(episodes, 'episode')}, {counted(summary['steps'], 'step')}"
    lines = [f"Converted {size} from {summary['format']} to {summary['store']}."]
    for label, text in facts.items():
        lines += [f"  {'' if n else label:8}{line}" for n, line in enumerate(text.split("\n") if text else ())]
    messages = {heading: summary[kind] for kind, heading in _HEADINGS.items()}
    for kind in ("assumed", "left_out"):  # a message that is a warning too is shown once, among the warnings
        messages[_HEADINGS[kind]] = [m for m in summary[kind] if as_warning(kind, m) not in summary["warnings"]]
    return "\n".join([*map(printable, lines), *sections(messages)])


def sections(messages: dict[str, list[str]]) -> list[str]:
    """The lines of each heading that has messages, followed by its messages as a wrapped list."""
    width = min(shutil.get_terminal_size((100, 0)).columns, 100)
    wrapper = textwrap.TextWrapper(width, "  - ", "    ", break_on_hyphens=False, break_long_words=False)
    lines = []
    for heading, items in messages.items():
        if items:
            lines.append(heading)
        for item in items:
            unbroken = re.sub(r"(--[a-z-]+) (?=\S)", "\\1\0", printable(item))  # a flag stays with its value
            lines.append(wrapper.fill(unbroken).replace("\0", " "))
    return lines
