"""Puts this pipeline in the place of MaxText's own, by replacing a few of its functions.

hooks.py         replaces one function, after checking that it is as we know it
adapter.py       lists all the hooks, and gives the trainers our iterators
keys.py          keeps our keys out of MaxText's config
checkpoints.py   saves and restores the data's state with the model's
losses.py        adds the loss of each source to the metrics

Every replacement takes the function that it replaces as its first argument, `original`.
"""

from .adapter import install
