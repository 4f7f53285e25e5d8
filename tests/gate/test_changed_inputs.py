"""A benchmark that changes along with its code hides no slowdown, and gets no credit for doing less."""

import pytest

LIBRARY = """
    import scripted
    def signed({arguments}): scripted.spend({signed})
    def per_row(rows): scripted.spend({per_row} * rows)
    def steady(rows): scripted.spend(1e-5 * rows)
"""


@pytest.fixture
def ran(project, sample):
    project.write("test_it.py", sample("changed_inputs").read_text())
    project.write("lib.py", LIBRARY.format(arguments="n", signed=0.001, per_row=1e-5))
    project.commit()
    project.write("test_it.py", sample("changed_inputs").read_text().replace("IS_HEAD = False", "IS_HEAD = True"))
    project.write("lib.py", LIBRARY.format(arguments="n, mode", signed="0.01 if n else 0.001", per_row=3e-5))
    return project.gate()


def test_changed_benchmarks(ran):
    assert ran.verdicts == {
        "test_new_signature_and_slower": "regressed",
        "test_new_signature": "incomparable",
        "test_shrunk_list_and_slower": "regressed",
        "test_shrunk_number_and_slower": "regressed",
        "test_shrunk_just_enough_to_hide_it": "regressed",
        "test_shrunk_number": "incomparable",
        "test_enlarged_list": "incomparable",
    }, ran.output
    ran.fails(
        "test_new_signature_and_slower", "own test, although the inputs differ: args[1] was absent", "Accel-Accept"
    )
    assert "; not slower (" in ran.cases["test_new_signature"]["reason"]
