"""How much time the engine may spend on one function or cell, so that it never makes a program much slower.

The first compilation is free. Whatever follows comes out of a small share of the time that the calls would
have taken eagerly, and out of part of the time that compiled calls have saved.
"""

import math

# Shares of the eager time. With the errors of the estimates, the two must stay under a tenth.
FOR_COMPILING, FOR_LOOKING = 0.06, 0.01
# Calls that have taken this share of a compilation's time are expected to go on long enough to repay it.
PROOF_OF_USE = 0.5
_OF_SAVINGS = 0.5
# Lets a hiccup of the machine pass without a verdict.
_GRACE_SECONDS = 0.005
_LONGEST_REST = 4096


class Budget:
    def __init__(self) -> None:
        self.eager_seconds = 0.0  # what the calls so far would have taken without the engine
        self.taken_seconds = 0.0  # what they took, apart from compiling
        self.compiling_seconds = 0.0
        self.free_seconds = 0.0  # the part of that which the first compilation took
        self.price = 0.0  # what the next attempt is expected to take
        self.has_compiled = False

    @property
    def net_seconds_saved(self) -> float:
        return self.eager_seconds - self.taken_seconds - self.compiling_seconds

    def count_calls(self, eager_seconds: float, taken_seconds: float) -> None:
        self.eager_seconds += eager_seconds
        self.taken_seconds += taken_seconds

    def count_attempt(self, seconds: float, *, compiled: bool, price: float | None = None) -> None:
        """An attempt that has not `compiled` ended in its capture. `price` is what another would take."""
        if not self.has_compiled and (compiled or not self.compiling_seconds):
            self.free_seconds += seconds
        self.compiling_seconds += seconds
        price = seconds if price is None else price
        self.price = price if compiled or not self.has_compiled else max(price, self.price)
        self.has_compiled |= compiled

    def allows_attempt(self, recurring_seconds: float, unpaid_paths: int = 0) -> bool:
        """Whether to compile for calls of a kind that has so far run eagerly for `recurring_seconds`.

        Each earlier path that has not earned back its compilation doubles the proof that is asked for.
        """
        credit = self._credit(FOR_COMPILING + FOR_LOOKING) - (self.compiling_seconds - self.free_seconds)
        proof = PROOF_OF_USE * self.price * 2**unpaid_paths
        return not self.price or (credit >= self.price and recurring_seconds >= proof)

    @property
    def overdrawn(self) -> bool:
        """Whether looking for a compiled path, or taking a slow one, has cost more than its share."""
        return self._credit(FOR_LOOKING) < -_GRACE_SECONDS

    def calls_to_rest(self, seconds_a_call: float) -> int:
        """How many calls must go straight to the original to make up for that."""
        debt = -self._credit(FOR_LOOKING) - _GRACE_SECONDS
        return min(max(math.ceil(debt / (FOR_LOOKING * max(seconds_a_call, 1e-7))), 0), _LONGEST_REST)

    def _credit(self, share: float) -> float:
        saved = self.eager_seconds - self.taken_seconds
        return share * self.eager_seconds + min(saved, _OF_SAVINGS * saved)
