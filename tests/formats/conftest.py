import itertools
import warnings

import pytest

import replaystore as rs
from replaystore.formats.registry import FORMATS


@pytest.fixture
def register():
    """Adds a format to the registry for one test."""
    before = list(FORMATS)
    yield FORMATS.append
    FORMATS[:] = before


@pytest.fixture
def convert(tmp_path):
    """Converts into a new store each time."""
    numbers = itertools.count()
    return lambda source, **options: rs.convert(source, tmp_path / f"store-{next(numbers)}.zarr", **options)


@pytest.fixture
def refused(tmp_path):
    """Checks that a conversion is refused with a matching message, and leaves nothing behind."""

    def check(source, match, **options):
        folder = tmp_path / "refused"
        folder.mkdir(exist_ok=True)
        with pytest.raises(rs.ReplayStoreError, match=match) as caught:
            rs.convert(source, folder / "store.zarr", **options)
        assert list(folder.iterdir()) == []
        return caught.value

    return check


@pytest.fixture
def no_other_warnings():
    """Our warnings are errors, except those that a test's own marks ignore. A module's mark would override those."""
    warnings.filterwarnings("error", category=UserWarning, module="replaystore|tests", append=True)
