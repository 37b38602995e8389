"""Hypothesis's strategies for spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st
from probes import box

shapes = st.lists(st.integers(1, 3), max_size=2)
seeds = st.integers(0, 2**16)
leaves = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(
        lambda sizes, start: spaces.MultiDiscrete(sizes, start=[start] * len(sizes)),
        st.lists(st.integers(1, 3), min_size=1, max_size=3),
        st.integers(-3, 3),
    ),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
    st.builds(
        lambda shape, bounds, dtype: box(*shape, low=bounds[0], high=bounds[1], dtype=dtype),
        shapes,
        st.sampled_from([(-1, 1), (10, 20), (0.1, 0.7), (0, np.inf), (-np.inf, np.inf)]),
        st.sampled_from([np.float32, np.float64]),
    ),
    st.builds(
        lambda shape, dtype: box(*shape, low=2, high=200, dtype=dtype), shapes, st.sampled_from([np.uint8, np.int32])
    ),
)
any_space = st.recursive(
    leaves,
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("zam"), parts, min_size=1).map(lambda d: spaces.Dict(list(d.items()))),
    ),
    max_leaves=4,
)
