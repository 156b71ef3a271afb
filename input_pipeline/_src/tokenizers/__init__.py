"""Finds and loads a tokenizer."""

from .files import TokenizerFiles
from .loader import Backend, TokenizerLoader
from .public import RunTokenizer
from .reference import HuggingFace, Tokenizer
