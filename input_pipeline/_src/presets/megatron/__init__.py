"""`grain_file_type=mmap_npy`: Megatron's samples, in the order in which Megatron gives them.

preset.py    the hooks and the task
keys.py      the keys, parsed into a plan
order.py     the arithmetic of the order, with no files
samples.py   all the samples as one file, which the core reads from its start
cache.py     the arrays of the order that are kept on disk
"""

from .preset import MegatronPreset
