"""The table that the conformance suite ends with."""

import re

SUITE = "--pyargs", "pytest_accelbench.conformance"


def checks(output):
    """Return each check's result and figure, by its title."""
    rows = re.findall(r"^\| (.+?) +\| (.+?) +\| (.*) \|$", output, re.MULTILINE)
    return {title: (result, figure) for title, result, figure in rows[2:]}


def having(result, output):
    return {title for title, (found, _) in checks(output).items() if found == result}
