"""Runs that were stopped in an earlier format resume to their known results."""

import pytest
import torch

import torchsteps as ts
from tests.checkpoint.fixtures.released import make, ranks, running
from tests.checkpoint.fixtures.released.scenarios import FOLDER, SCENARIOS

pytestmark = pytest.mark.filterwarnings("error")

UNFOUND = "unfound-module"  # A release that finds the module may warn, and saves it under a name of its own.
ALONE = [name for name, scenario in SCENARIOS.items() if scenario.ranks == 1 and name != UNFOUND]
ON_RANKS = [name for name, scenario in SCENARIOS.items() if scenario.ranks == 2]


def differences(found, known, tolerance, path="outcome"):
    """Floats may differ by rounding, as CPUs do. All else must be equal."""
    if isinstance(known, dict) and isinstance(found, dict) and found.keys() == known.keys():
        return [line for key in known for line in differences(found[key], known[key], tolerance, f"{path}[{key!r}]")]
    if isinstance(known, list) and isinstance(found, list) and len(found) == len(known):
        return differences(dict(enumerate(found)), dict(enumerate(known)), tolerance, path)
    close = pytest.approx(known, rel=tolerance, abs=tolerance) if type(known) is float else known
    return [] if type(found) is type(known) and found == close else [f"{path} is {found}, and was {known}"]


def assert_known(name, found, known):
    assert differences(found, known, SCENARIOS[name].tolerance) == []


@pytest.fixture
def stored(name, tmp_path):
    return running.unpack(name, tmp_path / "stored")


@pytest.mark.parametrize("name", ALONE)
def test_a_stored_run_resumes_to_its_known_result(name, stored):
    """The outcome holds ``resumed_from`` and the calls of each step, so a fresh start or repeated work shows."""
    assert_known(name, running.resume(name, stored, SCENARIOS[name].more_epochs), running.expected(name)["resumed"])


@pytest.mark.parametrize("name", [UNFOUND])
def test_parameters_that_were_saved_as_orphans_come_back(name, stored):
    with pytest.warns(UserWarning, match="holds no state for module/1/net"):
        found = running.resume(name, stored)
    assert_known(name, found, running.expected(name)["resumed"])


@pytest.mark.parametrize("name", ["early-stopped"])
def test_a_run_that_has_ended_stays_ended_with_its_best_weights(name, stored):
    with pytest.warns(UserWarning, match="already finished"):
        found = running.resume(name, stored)
    known = running.expected(name)
    assert_known(name, found, {**known["stopped"], "calls": {}, "resumed_from": known["resumed"]["resumed_from"]})


@pytest.mark.parametrize("name", [name for name in ALONE if SCENARIOS[name].state_dict])
def test_a_stored_state_dict_resumes_to_the_same_result(name, stored, tmp_path):
    state = torch.load(stored / running.STATE_DICT, weights_only=True)
    found = running.resume(name, tmp_path, state_dict=state)
    assert_known(name, found, {**running.expected(name)["resumed"], "resumed_from": None})


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_stored_run_gives_its_report_without_the_pipe(name, stored):
    known = running.expected(name)["stopped"]["report"]
    assert_known(name, running.summary(ts.Report.load(stored / FOLDER)), known)


@pytest.mark.parametrize("name", [name for name, scenario in SCENARIOS.items() if scenario.loads])
def test_a_stored_run_gives_its_weights_without_the_pipe(name, stored, monkeypatch):
    monkeypatch.chdir(stored)
    modules, known = SCENARIOS[name].build().weights, running.expected(name)["stopped"]["weights"]
    for key, stage in SCENARIOS[name].loads.items():
        assert running.weights_of(ts.load(FOLDER, modules[key], stage=stage)) == known[key]


@pytest.mark.slow
def test_runs_that_two_ranks_stored_resume_to_their_known_results(tmp_path):
    jobs = [("resume", name, running.unpack(name, tmp_path / name)) for name in ON_RANKS]
    for name, outcomes in zip(ON_RANKS, ranks.launch(jobs), strict=True):
        for outcome in outcomes:
            assert_known(name, outcome, running.expected(name)["resumed"])


def test_every_stored_run_has_its_scenario():
    assert {path.parent for path in running.FIXTURES.glob("*-runs/*/expected.json")} == set(
        map(running.stored, SCENARIOS)
    )


def test_a_stored_run_is_never_made_again(tmp_path):
    with pytest.raises(FileExistsError):
        make.make("nested", tmp_path)
