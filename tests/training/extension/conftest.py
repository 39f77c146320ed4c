import itertools
import textwrap

import pytest


@pytest.fixture
def extension(tmp_path):
    """Writes a new file with that code, after the usual imports, and returns its path."""
    numbers = itertools.count()

    def write(code):
        path = tmp_path / f"mine{next(numbers)}.py"
        path.write_text("import numpy as np, torch\n" + textwrap.dedent(code))
        return path

    return write
