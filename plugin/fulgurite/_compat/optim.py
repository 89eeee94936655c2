"""Private names of torch's optimizers. Importing this changes nothing in them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.autograd import profiler
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Step = TypeVar("Step", bound=Callable[..., Any])


def hooked_on_demand(ignored_hook: Callable[..., None]) -> Callable[[Step], Step]:
    """Let a ``step`` go through torch's wrapper only if a hook or a profiler is there to see it.

    That wrapper's profiler mark takes as long as several launches.

    Args:
        ignored_hook: A global pre-hook that has nothing to do for this optimizer.
    """

    def decorate(step: Step) -> Step:
        with_hooks = Optimizer.profile_hook_step(step)

        @functools.wraps(step)
        def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            is_watched = (
                profiler._is_profiler_enabled
                or self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_post_hooks
                or [*_global_optimizer_pre_hooks.values()] != [ignored_hook]
            )
            return (with_hooks if is_watched else step)(self, *args, **kwargs)

        wrapper.hooked = True  # type: ignore[attr-defined]
        return cast(Step, wrapper)

    return decorate
