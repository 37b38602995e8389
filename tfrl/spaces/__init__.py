"""Gymnasium spaces: their leaves, their masks, and checks on their values."""

from tfrl.spaces.serialization import from_json as from_json, same as same, to_json as to_json
from tfrl.spaces.structure import (
    MASK_KEY as MASK_KEY,
    Leaf as Leaf,
    Leaves as Leaves,
    Path as Path,
    check_playable as check_playable,
    describe as describe,
    is_bounded as is_bounded,
    is_channels_first as is_channels_first,
    is_image as is_image,
    leaves as leaves,
    misfit as misfit,
    nbytes as nbytes,
    pack as pack,
    pick as pick,
    same_actions as same_actions,
    zeros as zeros,
)
