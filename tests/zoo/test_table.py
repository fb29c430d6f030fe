"""Every cell of the table."""

import dataclasses

import pytest

from tests.zoo.promises import PROMISES, Trial
from tests.zoo.row import DoesNotApply, Fault
from tests.zoo.table import ROWS

pytestmark = pytest.mark.slow


class KnownFault(Exception):
    """The only error that counts as an expected failure."""


def cells():
    for row in ROWS:
        for name, script in row.scripts().items():
            for promise in PROMISES:
                cell = row.cells.get(promise)
                marks = [pytest.mark.xdist_group(name), pytest.mark.programs(script.module)]
                if isinstance(cell, Fault):
                    marks.append(pytest.mark.xfail(reason=cell.reason, raises=KnownFault, strict=True))
                if not isinstance(cell, DoesNotApply):
                    yield pytest.param(row, script, promise, id=f"{name}-{promise}", marks=marks)


@pytest.fixture(scope="module")
def trial_of(tmp_path_factory):
    """The cells of a script share its runs."""
    trials = {}

    def trial(row, script):
        if repr(script) not in trials:
            trials[repr(script)] = Trial(row, script, tmp_path_factory.mktemp("trial"))
        return trials[repr(script)]

    return trial


@pytest.mark.parametrize(("row", "script", "promise"), list(cells()))
def test_cell(trial_of, row, script, promise):
    check, fault = PROMISES[promise], row.cells.get(promise)
    problems = check(trial_of(row, script))
    if fault and problems and all(map(fault.explains, problems)):
        if fault.without:
            control = dataclasses.replace(script, options=script.options | fault.without)
            assert check(trial_of(row, control)) == [], "It also fails without the cause of its known fault."
        raise KnownFault("\n".join(problems))
    assert not problems, "\n".join(problems)
