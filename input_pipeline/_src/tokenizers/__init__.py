"""Finds and loads a tokenizer."""

from .continuations import Continuations
from .loader import TokenizerLoader
from .public import RunTokenizer
from .reference import HuggingFace, Tokenizer
