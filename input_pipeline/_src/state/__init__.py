"""What a saved state holds, how it is written, and how it resumes under a changed config."""

from .changes import settle_first_change, under_recipe
from .migrations import Present, TokenizerFacts
from .resuming import check_keys, other_files, refuse_doubtful_renaming, resume, saved_names
from .state import Delivered, SavedSource, State
