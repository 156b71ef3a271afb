"""The special cases, each with its keys, listing, task and row rules.

The core knows them only as this list of subclasses of `config.Preset`, which describes the hooks.
"""

from ..config import Preset
from .diffusion import DiffusionPreset
from .distillation import DistillationPreset
from .megatron import MegatronPreset
from .mlperf import MlperfPreset
from .olmo import OlmoPreset
from .vision import VisionPreset

PRESETS: tuple[type[Preset], ...] = (
    OlmoPreset,
    MlperfPreset,
    MegatronPreset,
    VisionPreset,
    DistillationPreset,
    DiffusionPreset,
)
"""A run has the first that its keys switch on.

Nothing stops the keys from switching on two. So a preset must refuse, in `check_keys`, those that
it cannot be used with.
"""
