"""The short cuts of `nests` give what dm-tree gives."""

import collections

import numpy as np
import tree
from hypothesis import given, settings, strategies as st

from tfrl import nests

Pair = collections.namedtuple("Pair", "first second")
NESTS = st.recursive(
    st.integers(0, 9).map(np.array) | st.integers(0, 9),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("cab"), inner)
        | st.dictionaries(st.sampled_from("cab"), inner).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(NESTS)
def test_mapping_and_paths_agree_with_dm_tree(nest):
    doubled = nests.map_leaves(lambda leaf: 2 * leaf, nest)
    assert doubled == tree.map_structure(lambda leaf: 2 * leaf, nest)
    tree.assert_same_structure(doubled, nest)
    assert nests.map_leaves(lambda twice, once: twice - once, doubled, nest) == nest
    assert nests.with_paths(nest) == tree.flatten_with_path(nest)
