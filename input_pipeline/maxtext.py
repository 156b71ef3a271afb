"""Puts this pipeline in the place of MaxText's own, in an installed and unmodified MaxText.

import input_pipeline.maxtext
input_pipeline.maxtext.install()   # before MaxText's config is loaded
"""

from input_pipeline._src.maxtext import install

__all__ = ["install"]
