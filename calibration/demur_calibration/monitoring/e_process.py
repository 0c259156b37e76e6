"""A mixture of betting martingales over start times. docs/monitoring.md has the proof."""

import math
from typing import Self

from demur_calibration.monitoring.stored import StoredState, make_stored_field

_FRACTION_COUNT = 8
MAX_LOSS_FRACTION = 0.9
_MIN_BETTING_FRACTION = 0.1
_START_WEIGHT_SCALE = 100
# Far above any alarm threshold, and far below overflow.
_MAX_WEALTH = 1e100


def get_start_weight(unit_count: int) -> float:
    """The total weight of the first `unit_count` start times, which nears 1 slowly."""
    return 1 - math.pow(1 + unit_count / _START_WEIGHT_SCALE, -0.25)


class EProcess(StoredState):
    """Wealth that grows in expectation only if the failure rate exceeds the tolerance."""

    betting_fractions: list[float] = make_stored_field("stakes")
    wealth: list[float]
    """For each betting fraction, summed over the start times that have been added."""
    start_weight: float = make_stored_field("started", default=0.0)

    @classmethod
    def from_tolerance(cls, tolerance: float) -> Self:
        """Betting fractions on a geometric grid, the largest losing 90% on an excess of −α."""
        span = MAX_LOSS_FRACTION / tolerance / _MIN_BETTING_FRACTION
        ratio = span ** (1 / (_FRACTION_COUNT - 1))
        fractions = [_MIN_BETTING_FRACTION * ratio**index for index in range(_FRACTION_COUNT)]
        return cls(betting_fractions=fractions, wealth=[0.0] * _FRACTION_COUNT)

    def add_start_weight(self, start_weight: float) -> None:
        """Add the start times up to the total `start_weight`. The e-value does not change."""
        if (increment := start_weight - self.start_weight) > 0:
            self.start_weight = start_weight
            self.wealth = [wealth + increment for wealth in self.wealth]

    def update_wealth(self, excess: float) -> None:
        """Bet on `excess`, the failures beyond the tolerated ones, which is at least −α."""
        self.wealth = [
            min(wealth * (1 + fraction * excess), _MAX_WEALTH)
            for fraction, wealth in zip(self.betting_fractions, self.wealth, strict=True)
        ]

    def discard_wealth(self, start_weight: float) -> None:
        """Drop the start times up to the total `start_weight`. The e-value cannot rise."""
        self.add_start_weight(start_weight)
        self.wealth = [0.0] * _FRACTION_COUNT

    @property
    def e_value(self) -> float:
        return sum(self.wealth) / _FRACTION_COUNT + 1 - self.start_weight
