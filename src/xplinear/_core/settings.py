"""Settings that several layers obey. They are read at import."""

import os


def _wants_portable() -> bool:
    setting = os.environ.get("XPLINEAR_PORTABLE", "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(
            f"XPLINEAR_PORTABLE is {setting!r}. Valid values: 1 for the array API definitions "
            "alone; 0, or unset it, for the fastest routes."
        )
    return setting == "1"


PORTABLE = _wants_portable()
