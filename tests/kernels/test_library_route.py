"""The route on the library's products, which serves AMX, macOS and large inputs. Other files' tests run on it."""

import pytest

from . import test_contracts, test_head, test_head_options, test_lowrank, test_margin, test_targets
from .conftest import forced

pytestmark = pytest.mark.usefixtures("not_whole")


@pytest.fixture(params=["cpu"])
def backend(request):
    yield from forced(request.param)


loss = test_contracts.loss
test_linear_matches_float64 = test_head.test_matches_float64
test_margin_matches_float64 = test_margin.test_loss_matches_float64
test_options = test_head_options.test_options_mean_what_they_mean_in_torch
test_binary = test_head_options.test_binary_cross_entropy_is_torchs
test_sub_centers = test_head_options.test_sub_centers_with_every_other_margin_option
test_pos_weight = test_targets.test_pos_weight_is_torchs
test_no_labels = test_contracts.test_no_labels
test_bad_labels = test_contracts.test_bad_labels
test_nan_stays_in_its_row = test_contracts.test_nan_stays_in_its_row
test_softmax_matches_float64 = test_lowrank.test_softmax_matches_float64
test_low_rank_loss_matches_float64 = test_lowrank.test_loss_matches_float64
test_predict = test_lowrank.test_predict_gives_the_likeliest_classes
test_wide_ensemble = test_lowrank.test_every_route_of_a_wide_ensemble_on_the_cpu
