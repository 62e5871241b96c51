"""Rows of a table of goals. A section that returns a list of them has a table of its own name in the page."""

HEAD = ["", "Measured", "Goal", ""]


def figure(label, measured):
    return [label, measured, None, ""]


def at_least(label, measured, goal):
    return [label, measured, f"≥ {goal:,}", "" if measured >= goal else "**missed**"]


def at_most(label, measured, goal):
    return [label, measured, f"≤ {goal:,}", "" if measured <= goal else "**missed**"]
