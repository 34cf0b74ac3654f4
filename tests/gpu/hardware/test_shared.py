"""Tests of the CPU suites, with their tensors sent from a GPU."""

import pytest

from ...calls.test_replies import test_a_value_used_on_odd_steps_only  # noqa: F401
from ...calls.test_parity import test_four_stages_on_two_peers_with_changing_lengths  # noqa: F401
from ...calls.test_scenarios import test_a_plus_b, test_gradient_by_key, test_many_tensors_are_one_message  # noqa: F401
from ...support.gpus import through_gpus
from ...links.test_conformance import (  # noqa: F401
    test_everybody_sends_256_mib_first,
    test_sizes_either_side_of_every_threshold_arrive_in_order,
)

pytestmark = pytest.mark.parametrize("run", [through_gpus], ids=["nccl"])
