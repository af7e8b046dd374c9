"""These tests are about the compiled kernel, so only switching it off leaves them out."""

import os

if os.environ.get("XPLINEAR_KERNEL") == "off":
    collect_ignore_glob = ["test_*.py"]
