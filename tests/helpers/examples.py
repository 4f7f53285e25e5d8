"""The code blocks of a Markdown page."""

import re


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def write_examples(page, folder):
    """A block that starts with a file's name starts that file, and any other goes on with the last."""
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            file = folder / named[1]
        with file.open("a") as example:
            example.write(block)
