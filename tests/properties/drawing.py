"""What the property tests share. `PROPERTY_SCALE=100 pytest tests/properties` hunts with a hundred times the cases."""

import copy
import json
import os
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

STORED = Path(__file__).parents[1] / "stored/version-1"
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
SCALARS = (
    st.sampled_from([None, True, 0, -1, 1e-300, 1e19, -1e19, 10**19, 1e308, 10**400, "", "host", "\ud800"])
    | st.integers(-5, 5000)
    | st.floats()
    | st.text(max_size=6)
)
REMOVED = object()


def seeded(examples):
    """The same cases at every run. A test that takes `tmp_path` writes its files afresh for each."""
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples * int(os.environ.get("PROPERTY_SCALE", "1")),
        suppress_health_check=list(HealthCheck),
    )


def json_values(keys=None, leaves=SCALARS):
    keys = st.text(max_size=3) if keys is None else keys
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=6
    )


def texts_of(*pieces, most=20):
    """Random characters seldom get past a parser's first check, and its own words do."""
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


def stored(name):
    return json.loads((STORED / name).read_text())


def places(value, here=()):
    """The path to every value, but only to the first two of a list's."""
    items = value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    for key, item in items:
        yield (*here, key)
        yield from places(item, (*here, key))


def damaged(document, values=None):
    """Copies of `document`, each with a few values replaced or removed."""
    values = SCALARS | json_values() | st.just(REMOVED) if values is None else values
    edits = st.dictionaries(st.sampled_from(list(places(document))), values, min_size=1, max_size=3)
    return edits.map(lambda chosen: _Damaged(document, chosen))


class _Damaged(dict):
    """A failure shows the edits, and not the whole document."""

    def __init__(self, document, edits):
        super().__init__(copy.deepcopy(document))
        self._edits = edits
        for path in sorted(edits, key=lambda path: (len(path), str(path)), reverse=True):
            inside = self
            for key in path[:-1]:
                inside = inside[key]
            if edits[path] is REMOVED:
                del inside[path[-1]]
            else:
                inside[path[-1]] = edits[path]

    def _repr_pretty_(self, printer, cycle):
        printer.text(repr(self._edits))
