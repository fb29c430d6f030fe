"""On a device, what a loss has counted stays a tensor."""

from tests.drivers.iteration.test_loss_counts import (  # noqa: F401
    test_a_batch_with_no_target_adds_nothing,
    test_a_resume_is_exact,
    test_capture_keeps_the_bits,
    test_equal_counts_give_the_bits_of_dividing_by_the_window,
    test_parts_give_the_update_and_the_loss_of_the_whole,
)
