"""The marker by which a model or a loss asks for inputs that do not depend on the user's units."""

from typing import TypeVar

T = TypeVar("T")

_MARK = "takes_normalized_inputs"


def normalized(marked: T) -> T:
    """Marks a model as taking standardised observations, or a loss as taking centred and scaled rewards.

    Under the default `"auto"`, the mark turns on `normalize_observations` or `normalize_rewards`. Rewards are centred
    only if every loss carries it, and `postprocess_fn` too, which the policy class's `has_marked_losses()` tells. A
    marked loss must discount by `config.gamma`, or by the batch's `discounts`, and count nothing after a termination.

    Args:
        marked: A model, its class, a loss function or a `postprocess_fn`. A subclass does not inherit the mark.

    Returns:
        The same object, so that this serves as a decorator.

    Example:
        ```python
        def make_model(policy, obs_space, action_space, config):
            layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(int(action_space.n))]
            return tfrl.normalized(keras.Sequential(layers))
        ```
    """
    setattr(marked, _MARK, True)
    return marked


def unmark(model: object) -> None:
    """Overrules the mark of a model's class, for a model whose weights are learned on raw observations."""
    setattr(model, _MARK, False)


def is_marked(candidate: object) -> bool:
    """Whether the object itself, or its very class, carries the mark. A subclass may feed raw values to a backbone."""
    return bool(getattr(candidate, "__dict__", {}).get(_MARK, vars(type(candidate)).get(_MARK, False)))
