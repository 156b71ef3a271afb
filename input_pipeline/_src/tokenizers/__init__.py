"""Finds and loads a tokenizer."""

from .loader import TokenizerLoader
from .public import RunTokenizer
from .reference import HuggingFace, Tokenizer
