"""Runs that release 0.1.0 stopped resume to their known results, and the same runs still write the same names."""

import re

import pytest
import torch

import torchsteps as ts
from tests.checkpoint.fixtures.released import make, ranks, running
from tests.checkpoint.fixtures.released.names import names_in
from tests.checkpoint.fixtures.released.scenarios import FOLDER, SCENARIOS

pytestmark = pytest.mark.filterwarnings("error")

UNFOUND = "unfound-module"  # A release that finds the module may warn, and saves it under a name of its own.
ALONE = [name for name, scenario in SCENARIOS.items() if scenario.ranks == 1 and name != UNFOUND]
ON_RANKS = [name for name, scenario in SCENARIOS.items() if scenario.ranks == 2]

# The states and settings of optimizers, schedulers, scalers and metrics, whose names their libraries choose.
FOREIGN = re.compile(
    r"\['(param_groups|original|scaler)'\]\[|\['state'\]\[\d|\['state'\]\['(?!seed|search)"
    r"|[/.](schedulers/\d+|scheduler)'\]\['(?!total|steps|original|scheduler'\] =|class)"
    r"|\['(experiment|settings)'\]\['[^']*/(optimizers|by_hand)/\d+'\]\['(?!class|tensors)"
)
# What was added since. The first release passes over these keys.
ADDED = re.compile(
    r"manifest\.json\['(seed|schedules|data_samples|finished)'\]|\.pt\['(attributes|forms|gradients)'\]|\['prints'\]"
    r"|\['opening'\]\['attributes'\]|config\.json\['(checkpoint_also|checkpoint_ignore|reread|set_epoch)'\]"
    r"|starts\.json|\['counted_in'\]|\['(losses|tallies)'\]\['[^']*'\]\['samples'\]"
)
# A Trainer's mode is found from its metric, and it draws no seed if the script has one.
NEW_DEFAULTS = re.compile(r"((?:config\.json|\['run'\])\['(?:mode|seed)'\]) = .*")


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


def assert_same_names(name, fresh, stored):
    (stored / FOLDER / ".lock").touch()  # Every run leaves one, and it keeps runs of other releases out too.
    now, then = names_in(fresh), names_in(stored)
    if make.versions() != running.expected(name)["versions"]:
        now, then = ({line for line in lines if not FOREIGN.search(line)} for lines in (now, then))
    now, then = ({NEW_DEFAULTS.sub(r"\1", line) for line in lines} for lines in (now, then))
    new = sorted(line for line in now - then if not ADDED.search(line))
    assert {"lost": sorted(then - now), "new": new} == {"lost": [], "new": []}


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


@pytest.mark.parametrize("name", ALONE)
def test_the_same_run_writes_the_same_names(name, stored, tmp_path):
    (fresh := tmp_path / "fresh").mkdir()
    running.stop(name, fresh)
    assert_same_names(name, fresh, stored)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """For each scenario, what each rank resumed to, and the place of a run that was stopped just now."""
    fresh = {name: tmp_path_factory.mktemp(name) for name in ON_RANKS}
    jobs = [("resume", name, running.unpack(name, tmp_path_factory.mktemp(name) / "stored")) for name in ON_RANKS]
    outcomes = ranks.launch(jobs + [("stop", name, place) for name, place in fresh.items()])
    return dict(zip(ON_RANKS, outcomes, strict=False)), fresh


@pytest.mark.slow
@pytest.mark.xdist_group("released")
@pytest.mark.parametrize("name", ON_RANKS)
class TestOnTwoRanks:
    def test_a_stored_run_resumes_to_its_known_result(self, name, launched):
        for outcome in launched[0][name]:
            assert_known(name, outcome, running.expected(name)["resumed"])

    def test_the_same_run_writes_the_same_names(self, name, launched, stored):
        assert_same_names(name, launched[1][name], stored)


def test_every_stored_run_has_its_scenario():
    assert {path.name for path in running.STORED.iterdir() if path.is_dir()} == set(SCENARIOS)


def test_a_stored_run_is_never_made_again(tmp_path):
    with pytest.raises(FileExistsError):
        make.make("nested", tmp_path)
