"""MLflow keeps texts and images in files that are named after the value."""

import pytest

from torchsteps.writers.mlflow import _legal


@pytest.mark.parametrize("name", ["字" * 100, "valid/" + "字" * 300, "字" * 100 + "/" + "é" * 140, "a" * 300])
def test_a_long_name_fits_a_file_system_and_stays_its_own(name, tmp_path):
    (tmp_path / _legal(name)).mkdir(parents=True)
    assert len(_legal(name)) <= 250 and _legal(name) != _legal(name + name[-1])


def test_a_name_that_fits_stays_as_it_is():
    assert _legal(name := "字" * 85 + "/" + "字" * 85) == name
