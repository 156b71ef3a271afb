"""From slabs to global arrays."""
