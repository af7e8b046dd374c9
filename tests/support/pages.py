"""The code blocks of a Markdown page."""

import re
import textwrap

FENCE = re.compile(
    r"(?:<!-- *backend: *(?P<backend>\S+) *-->\s*)?"
    r"^ *```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)


def scripts(page):
    """Each backend's script, in which code keeps the line numbers that it has on the page."""
    text, found = page.read_text(encoding="utf-8"), {}
    for block in FENCE.finditer(text):
        if block["language"] == "python":
            backend = block["backend"] or "numpy"
            script = found.get(backend, "")
            gap = text.count("\n", 0, block.start("code")) - script.count("\n")
            found[backend] = script + "\n" * gap + textwrap.dedent(block["code"])
    return found
