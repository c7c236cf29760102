"""Whatever a YAML or JSON file can hold, with the texts that mean something to Hydra."""

from hypothesis import strategies as st

TRICKY = [
    "",
    " ",
    "???",
    "${",
    "${seed}",
    "${run:a}",
    "1,2",
    "[",
    "a=b",
    "range(3)",
    "interval(0,1)",
    "\0",
    "é",
    "~",
    ".",
]
SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from(TRICKY) | st.text(max_size=5)
KEYS = st.sampled_from([*TRICKY, "name", "path", "stage", "lr", "seed"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=4
)
