"""What `merge` and `concat` share: names for the stores, and the fields and options that hold for all of them."""

from collections.abc import Sequence

from replaystore._messages import advice
from replaystore.errors import InvalidValueError
from replaystore.schema import Field, dtype_name, is_encoded
from replaystore.storage.format.options import StoreOptions
from replaystore.views.view import View


def short_names(locations: list[str]) -> list[str]:
    """The shortest path suffixes that tell the locations apart. Full paths would leak if the result is shared.

    >>> short_names(["/home/me/lab/a.zarr", "/home/me/b.zarr"]), short_names(["/left/run.zarr", "/right/run.zarr"])
    (['a.zarr', 'b.zarr'], ['left/run.zarr', 'right/run.zarr'])
    """
    for depth in range(1, max(location.count("/") for location in locations) + 1):
        names = ["/".join(location.rstrip("/").split("/")[-depth:]) for location in locations]
        if len(set(names)) == len(set(locations)):
            return names
    return locations


def common_fields(sources: Sequence[tuple[str, dict[str, Field]]], verb: str) -> dict[str, Field]:
    """The fields of the first named dataset that has any, if the others differ from them in compression at most.

    A field that any dataset holds as video or pictures is encoded, so that a copy keeps those files.
    """

    def describe(field: Field | None) -> str:
        return "missing" if field is None else f"a {field.kind} field of {dtype_name(field.dtype)}{list(field.shape)}"

    with_fields = [(name, fields) for name, fields in sources if fields]
    if not with_fields:
        return {}
    first, fields = with_fields[0]
    mismatches = [
        f"{path!r} is {describe(fields.get(path))} in {first!r}, but {describe(theirs.get(path))} in {name!r}"
        for name, theirs in with_fields[1:]
        if theirs != fields
        for path in sorted(fields.keys() | theirs.keys())
        if describe(fields.get(path)) != describe(theirs.get(path))
    ]
    if mismatches:
        more = f"; and {len(mismatches) - 20:,} more" if len(mismatches) > 20 else ""
        fix = advice(
            python="Make them agree with a writer's rename_field, add_field or drop_field, or with rs.transform, which "
            "takes dtypes= and a function that changes the fields.",
            command="Make one of them again with `replaystore convert`, where --dtype FIELD=TYPE sets a field's dtype, "
            "or with `replaystore copy`, where --resize sets the size of pictures.",
        )
        raise InvalidValueError(f"Datasets to {verb} need the same fields: {'; '.join(mismatches[:20])}{more}. {fix}")
    return {path: max((theirs[path] for _, theirs in with_fields), key=is_encoded) for path in fields}


def common_options(views: Sequence[View], fields: dict[str, Field]) -> StoreOptions:
    """The options for episodes that are added later: the first view's splitting, and lossy settings that all share."""
    filled = [view for view in views if view.fields]
    compression = {}
    for path in (path for path, field in fields.items() if is_encoded(field)):
        first, *others = (view.options.lossy_settings(view.fields[path]) for view in filled)
        if first is not None and all(other == first for other in others):
            compression[path] = first
    splitting = {"val_fraction": views[0].options.val_fraction, "split_seed": views[0].options.split_seed}
    return StoreOptions.checked(splitting | {"compression": compression or "auto"})
