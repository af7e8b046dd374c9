"""The functions of docs/quantized.md, as a reader would copy them."""

import ast
from pathlib import Path
from types import SimpleNamespace

from pages import scripts

_PAGE = Path(__file__).parents[2] / "docs" / "quantized.md"


def _defined():
    page = ast.parse(scripts(_PAGE)["numpy"])
    page.body = [statement for statement in page.body if isinstance(statement, ast.FunctionDef)]
    names = {}
    exec("import numpy as np; from xplinear import FrozenLinear", names)
    exec(compile(page, _PAGE, "exec"), names)
    return SimpleNamespace(**names)


recipes = _defined()
