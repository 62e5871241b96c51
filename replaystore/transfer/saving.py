"""`Dataset.save`: a compact copy of a view in a folder, in a zip or at a URL."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from replaystore import _arguments as check
from replaystore._messages import advice
from replaystore.errors import InvalidValueError
from replaystore.storage.sources.locations import Location, as_text, is_url, is_zip
from replaystore.transfer.copying import copy_view, staged_copy
from replaystore.transfer.recoding import plan_copy
from replaystore.views.selections import refuse_repeated_ids
from replaystore.views.view import View, checked_attrs


def save(
    view: View,
    target: Location,
    attrs: Mapping[str, Any] | None,
    private: bool | None,
    compression: Any = None,
    resize: Any = None,
) -> None:
    target = as_text(target)
    check_private(target, private)
    refuse_repeated_ids(view.spans, "save")
    plan = plan_copy(view, checked_attrs(attrs), compression, resize)
    plan = replace(plan, attrs=checked_attrs(plan.attrs))
    if is_url(target) or is_zip(target) or view.is_remote:
        from replaystore.transfer import resumable  # imports the code for remote stores, which is slow to load

        resumable.save(plan, target, private)
        return
    with staged_copy(target, plan.options, plan.attrs) as store:
        copy_view(plan, store, [view.spans])


def check_private(target: str, private: bool | None) -> None:
    """Refuse `private` for a target where it would have no effect."""
    if private is None:
        return
    check.flag("private", private)
    if is_url(target):
        from replaystore.storage.sources.remote.urls import target_at

        if target_at(target).has_visibility:
            return
    option = advice(python="private=", command="--private")
    raise InvalidValueError(
        f"{option} is only for hf://datasets/ addresses. Who can read a folder, a zip or a bucket is set by its own "
        "permissions. Leave the option out."
    )
