"""How a dataset shows itself in a terminal and in a notebook: shapes, not data."""

from html import escape

from replaystore._messages import counted
from replaystore.views.view import View


def _headline(view: View) -> str:
    root, episodes, steps = view.snapshot.root, len(view.spans), view.spans.total_steps
    unit = "episode" if view.spans.cuts is None else "piece"
    return f"{counted(episodes, unit)}, {counted(steps, 'step')}, from {view.location!r} at version {root.commit}"


def _rows(view: View) -> list[tuple[str, ...]]:
    return [
        (
            name if name.isprintable() else ascii(name),
            f"[{', '.join(['T+1' if field.kind == 'state' else 'T', *map(str, field.shape)])}]",
            field.dtype.name,
            "assigned" if name in view.assigned else field.compression,
        )
        for name, field in view.fields.items()
    ]


def as_text(view: View) -> str:
    rows = _rows(view)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"<Dataset of {_headline(view)}>", *lines])


def as_html(view: View) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    head, body = line("th", ("field", "shape", "dtype", "storage")), "".join(line("td", row) for row in _rows(view))
    return (
        f"<p><b>Dataset</b> of {escape(_headline(view))}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>"
    )
