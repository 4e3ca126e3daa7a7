"""How often one request's guesses have been right."""

from collections.abc import Sequence

_PRIOR_TRIES = 4.0  # what the prior is worth
_KEPT = 0.97  # of the past, at each try


class AcceptanceRates:
    """One rate for each kind of guess. It begins at its prior, and follows the latest tries."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.rates = list(priors)
        self._priors = priors
        self._hits, self._tries = [0.0] * len(priors), [0.0] * len(priors)

    def record(self, kind: int, is_hit: bool) -> None:
        self._update(kind, is_hit, 1)

    def fade(self, kind: int) -> None:
        """Moves a rate that isn't being tried back to its prior, so that it is tried again."""
        self._update(kind, 0, 0)

    def _update(self, kind: int, hits: int, tries: int) -> None:
        self._hits[kind] = all_hits = self._hits[kind] * _KEPT + hits
        self._tries[kind] = all_tries = self._tries[kind] * _KEPT + tries
        prior_hits = self._priors[kind] * _PRIOR_TRIES
        self.rates[kind] = (all_hits + prior_hits) / (all_tries + _PRIOR_TRIES)
