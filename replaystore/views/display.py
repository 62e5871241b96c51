"""A dataset's repr, as text and as HTML for notebooks. It shows counts and shapes, and reads no data."""

from html import escape

from replaystore._messages import counted
from replaystore.schema import dtype_name
from replaystore.views.overview import episode_shape, storage_label
from replaystore.views.view import View


def _headline(view: View) -> str:
    episodes = counted(len(view.spans), "episode" if view.spans.cuts is None else "piece")
    return f"{episodes}, {counted(view.spans.total_steps, 'step')}, from {view.location!r} at version {view.version}"


def _rows(view: View) -> list[tuple[str, ...]]:
    return [
        (
            name if name.isprintable() else ascii(name),
            f"[{episode_shape(field)}]",
            dtype_name(field.dtype),
            storage_label(view, field),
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

    head = line("th", ("field", "shape", "dtype", "storage"))
    body = "".join(line("td", row) for row in _rows(view))
    table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
    return f"<p><b>Dataset</b> of {escape(_headline(view))}</p>{table}"
