"""Puts this pipeline in the place of MaxText's own."""

from .adapter import install
