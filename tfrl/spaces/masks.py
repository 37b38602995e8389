"""Action masks: which of an action space's choices each entry of an observation's `action_mask` stands for."""

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.errors import DataError, UnsupportedSpaceError
from tfrl.nests import Nest


def choices(leaf: spaces.Leaf) -> list[int]:
    """For a discrete action leaf, the number of mask entries of each of its components."""
    if isinstance(leaf, gym_spaces.Discrete):
        return [int(leaf.n)]
    if isinstance(leaf, gym_spaces.MultiDiscrete):
        return leaf.nvec.ravel().tolist()
    return [] if isinstance(leaf, gym_spaces.Box) else [int(np.prod(leaf.shape))]


def num_choices(action_space: gym_spaces.Space) -> int:
    """The length of a mask over all discrete parts of `action_space`. 0 if it has none."""
    return sum(sum(choices(leaf)) for _, leaf in spaces.leaves(action_space, "action space"))


def has_mask(observation_space: gym_spaces.Space) -> bool:
    """Whether `observation_space` is a `Dict` with an action mask."""
    return isinstance(observation_space, gym_spaces.Dict) and spaces.MASK_KEY in observation_space.spaces


class MaskLayout:
    """Joins a mask into one vector that covers the discrete action leaves in order.

    The mask is that vector already, or a nest that follows the action space and may leave parts out.
    For `MultiBinary` an entry says whether the bit may be set.
    """

    def __init__(self, mask_space: gym_spaces.Space, action_space: gym_spaces.Space) -> None:
        masks = {path: int(np.prod(leaf.shape or ())) for path, leaf in spaces.leaves(mask_space)}
        actions = [(path, leaf) for path, leaf in spaces.leaves(action_space) if choices(leaf)]
        total = num_choices(action_space)
        # Each piece is a path into the mask, or None for choices that are always allowed, and its size.
        self.pieces: list[tuple[spaces.Path | None, int]] = [((), masks[()])] if () in masks else []
        for path, leaf in [] if self.pieces else actions:
            own = [(each, size) for each, size in masks.items() if each[: len(path)] == path]
            fits = sum(size for _, size in own) == sum(choices(leaf))
            self.pieces += own if fits else [(None, sum(choices(leaf)))]
        used = {path for path, _ in self.pieces if path is not None}
        if used != set(masks) or sum(size for _, size in self.pieces) != total:
            raise UnsupportedSpaceError(
                f"The action_mask, {mask_space}, does not fit the action space {action_space}. Give it one "
                f"entry for each discrete choice ({total} in all), as one vector or nested like the actions."
            )
        self.required: list[slice] = []  # The components of which one choice must be allowed.
        start = 0
        for _, leaf in actions:
            for size in choices(leaf):
                if not isinstance(leaf, gym_spaces.MultiBinary):
                    self.required.append(slice(start, start + size))
                start += size
        self._shapes = {path: leaf.shape or () for path, leaf in spaces.leaves(mask_space)}

    def rank(self, path: spaces.Path) -> int:
        """The number of axes of the mask's leaf at `path`, without batch axes."""
        return len(self._shapes[path])

    def allowed(self, mask: Nest) -> np.ndarray:
        """`mask`, with any leading axes, as one bool array [..., choices]."""
        first = next(path for path, _ in self.pieces if path is not None)
        shape = spaces.pick(mask, first).shape
        lead = shape[: len(shape) - self.rank(first)]
        parts = [
            np.ones((*lead, size), bool) if path is None else spaces.pick(mask, path).reshape(*lead, size) > 0
            for path, size in self.pieces
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)

    def check(self, mask: Nest, name: str, skip: np.ndarray | np.bool_ | None = None) -> None:
        """Raises if a row of `mask` allows nothing, unless `skip` is true for that row. `name` is for the error."""
        allowed = self.allowed(mask)
        for component in self.required:
            empty = ~allowed[..., component].any(-1)
            if skip is not None:
                empty &= ~skip
            if empty.any():
                row = "".join(f" in row {index}" for index in np.argwhere(empty)[0][:1])
                raise DataError(f"{name}['action_mask'] is all zero{row}: at least one action must be allowed.")
