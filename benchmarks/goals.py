"""Rows of a table of goals. A row with several values misses its goal if any of them does."""

HEAD = ["", "Measured", "Goal"]


def number(value):
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}"


def figure(label, *values):
    return _row(label, values, "", True)


def at_least(label, *values, goal):
    return _row(label, values, f"≥{goal:,}", min(values) >= goal)


def at_most(label, *values, goal):
    return _row(label, values, f"≤{goal:,}", max(values) <= goal)


def _row(label, values, goal, is_met):
    return [label, "; ".join(map(number, values)), goal if is_met else f"{goal}, **missed**"]
