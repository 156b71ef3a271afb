"""Finds which access to its files each source had when a state was saved."""

from collections.abc import Mapping

from ..sources import Listing, SourceIdentity
from ..state import State


class SavedAccess:
    """Knows a saved source by its name, or else by its files, since it may have been renamed."""

    def __init__(self, state: State | None, present_names: set[str]) -> None:
        self._by_name: Mapping[str, str] = {}
        self._unclaimed: list[SourceIdentity] = []
        if state:
            saved = {name: source.identity for name, source in state.sources.items()}
            self._by_name = {name: identity.access for name, identity in saved.items()}
            self._unclaimed = [saved[name] for name in saved if name not in present_names]

    def of(self, name: str, listing: Listing | None = None) -> str | None:
        """Returns None for a source that the state does not have."""
        if name in self._by_name:
            return self._by_name[name]
        if listing is None or not self._unclaimed:
            return None
        forms = [listing, listing.earlier, *listing.with_left_out]
        fingerprints = {each.fingerprint() for each in forms if each}
        return next((each.access for each in self._unclaimed if each.files in fingerprints), None)
