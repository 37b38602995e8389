"""The arguments of `build_tf_policy`, and how they become the plain functions that a policy's parts call."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias

from tfrl.graph.compilation import call_traced
from tfrl.marker import is_marked
from tfrl.nests import Nest

# `build_tf_policy` states what each takes and gives.
Function: TypeAlias = Callable[..., Nest]


@dataclasses.dataclass(frozen=True)
class Hooks:
    loss_fn: Function | Mapping[str, Function] | None = None
    get_default_config: Function | None = None
    validate_spaces: Function | None = None
    before_init: Function | None = None
    make_model: Function | None = None
    action_distribution_fn: Function | None = None
    extra_action_out_fn: Function | None = None
    postprocess_fn: Function | None = None
    stats_fn: Function | None = None
    before_loss_init: Function | None = None
    optimizer_fn: Function | None = None
    after_init: Function | None = None
    mixins: tuple[type, ...] = ()

    @property
    def takes_centered_rewards(self) -> bool:
        """Whether all that read rewards carry the mark of `tfrl.normalized`."""
        losses = self.loss_fn.values() if isinstance(self.loss_fn, Mapping) else [self.loss_fn]
        return all(map(is_marked, [*losses, *filter(None, [self.postprocess_fn])]))

    def bound_to(self, policy: object) -> "Hooks":
        """These hooks, of which the traced ones have their first argument already."""

        def bound(hook: Function) -> Function:
            def call(*args: Nest) -> Nest:
                return call_traced(hook, policy, *args)

            return call

        changes: dict[str, Nest] = {}
        for name in ("loss_fn", "action_distribution_fn", "extra_action_out_fn", "postprocess_fn", "stats_fn"):
            if isinstance(hook := getattr(self, name), Mapping):
                changes[name] = {key: bound(each) for key, each in hook.items()}
            elif hook is not None:
                changes[name] = bound(hook)
        return dataclasses.replace(self, **changes)


def method_of(policy: object, name: str) -> Function:
    """A traced method that a mixin may have overridden, as a plain function."""

    def call(*args: Nest) -> Nest:
        return call_traced(getattr(policy, name), *args)

    return call
