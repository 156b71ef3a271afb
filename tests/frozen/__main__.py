import tempfile
from pathlib import Path

from tests.frozen import freeze

freeze(Path(tempfile.mkdtemp()))
