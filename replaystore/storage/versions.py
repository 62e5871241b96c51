"""The root that a store had at an earlier version."""

from dataclasses import replace

from replaystore.storage.format import descriptions
from replaystore.storage.format.root import Root


def before_field_edits(root: Root, version: int) -> Root:
    """`root` with the fields of `version`, and what described them. Statistics that were saved later are left out."""
    kept = tuple(edit for edit in root.field_edits if edit.commit <= version)
    undone = root.field_edits[len(kept) :]
    if not undone:
        return root
    attrs = root.attrs
    for edit in reversed(undone):
        attrs = descriptions.attrs_before(attrs, edit)
    statistics = {name: entry for name, entry in root.statistics.items() if entry[0] < undone[0].statistics}
    older = root.with_field_edits(kept)
    old_names = dict(zip(root.stored, older.stored, strict=False))
    names = {name: old_names.get(name) for name in root.fields}
    options = descriptions.options_after(root.options, root.fields, names)
    return replace(older, attrs=attrs, options=options, statistics=statistics)
