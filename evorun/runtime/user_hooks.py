"""A user's mutation, fitness and callback functions, and validation of their results."""

import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from evorun.errors import InputError

USER_MUTATION = "own mutation"  # the operator's name in a lineage


class HeldOut(NamedTuple):
    """The validation rows that a `fitness` hook scores an individual on.

    `y` has shape (row_count,): numbers in the target's units, or column indices of `prediction`.
    `prediction` is numbers, or probabilities of shape (row_count, class_count). `weight` sums to 1.
    """

    y: np.ndarray
    prediction: np.ndarray
    weight: np.ndarray


# An individual is a graph or tree as hooks receive it. A genome is the engine's representation.
type Mutation[Individual] = Callable[[Individual, np.random.Generator], Individual]
type Fitness[Individual] = Callable[[Individual, HeldOut], float]
Callback = Callable[[dict[str, Any], Any], bool | None]


@dataclass(frozen=True)
class Hooks[Individual]:
    mutation: Mutation[Individual] | None = None
    fitness: Fitness[Individual] | None = None
    callback: Callback | None = None

    def __post_init__(self) -> None:
        for role, hook in vars(self).items():
            if hook is not None and not callable(hook):
                message = f"{role} must be callable, not {reprlib.repr(hook)}"
                raise InputError(message, code="invalid_hook")

    def get_names(self) -> dict[str, str]:
        """Return the function name of each hook that is set, by role."""
        hooks = {role: hook for role, hook in vars(self).items() if hook is not None}
        return {role: getattr(f, "__name__", type(f).__name__) for role, f in hooks.items()}

    def apply_mutation[Genome](
        self, parent: Individual, rng: np.random.Generator, encode: Callable[[Individual], Genome]
    ) -> Genome | None:
        """Return the encoded child, or None to use a built-in mutation. `encode` validates it."""
        if self.mutation is None:
            return None
        child = self.mutation(parent, rng)
        if child is NotImplemented:
            return None
        if not isinstance(child, type(parent)):
            raise self._make_result_error("mutation", child, f"a {type(parent).__name__}")
        try:
            return encode(child)
        except (ValueError, TypeError) as error:
            message = f"mutation {self.get_names()['mutation']!r} returned an invalid child"
            raise InputError(f"{message}: {error}", code="invalid_child") from None

    def compute_fitness(self, individual: Individual, held_out: HeldOut) -> float:
        assert self.fitness is not None
        value = self.fitness(individual, HeldOut(*(array.copy() for array in held_out)))
        if not isinstance(value, Real) or not math.isfinite(value):
            raise self._make_result_error("fitness", value, "a finite number")
        return float(value)

    def should_stop(self, record: dict[str, Any], best: Individual | list[Individual]) -> bool:
        assert self.callback is not None
        result = self.callback(dict(record), best)
        if result is not None and not isinstance(result, bool | np.bool_):
            raise self._make_result_error("callback", result, "True, False or None")
        return bool(result)

    def _make_result_error(self, role: str, result: object, expected: str) -> InputError:
        message = f"{role} {self.get_names()[role]!r} returned {reprlib.repr(result)}"
        return InputError(f"{message}, but must return {expected}", code="invalid_hook_result")
