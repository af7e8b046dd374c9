"""pydata `sparse` compiles its loops on first use, which takes far longer than running them."""

import os

os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
