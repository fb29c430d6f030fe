"""On a device, what a loss has counted stays a tensor."""

import pytest

from tests.drivers.iteration import test_loss_counts as counts

pytestmark = counts.pytestmark


@pytest.mark.parametrize("name", ["tokens", "class weights", "a mask", "a VAE"])
def test_parts_give_the_update_and_the_loss_of_the_whole(name):
    counts.assert_as_one_large_batch(counts.in_parts(name, [5, 2, 7]), name)


def test_a_batch_with_no_target_adds_nothing():
    counts.test_a_batch_with_no_target_adds_nothing(0)


def test_equal_counts_give_the_bits_of_dividing_by_the_window():
    counts.test_equal_counts_give_the_bits_of_dividing_by_the_window()


def test_capture_keeps_the_bits():
    counts.test_capture_keeps_the_bits("class weights", 3)
