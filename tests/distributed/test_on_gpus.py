"""The same bodies on CUDA tensors: NCCL with one rank, and two ranks on one GPU over Gloo."""

import pytest
import test_compile_in_parallel as compiling
import test_expert_parallel as experts
import test_multidevice_api as api
import test_resharding as resharding
import test_sharded_reductions as reductions
import test_streams as streams
import test_tensor_parallel as modules
import torch
from ranks import run_on

pytestmark = pytest.mark.gpu

EITHER = [
    (api.test_the_transport_moves_any_dtype, {}),
    (reductions.test_an_rfactor_across_devices_is_split_again_by_the_scheduler, {}),
    (api.test_dtensors, {}),
    (modules.test_column_then_row_wise, {"leading": (3, 4), "bias": True}),
    (modules.test_deepseek_matches_the_single_process_layer, {}),
]
ONE_RANK = [
    (compiling.test_data_parallel, {}),
    (compiling.test_fully_sharded, {}),
    (compiling.test_dtensor_tensor_parallel, {}),
]
TWO_RANKS = [
    (api.test_dtensors_with_uneven_shards, {"rows": 7}),
    (modules.test_redistributing_through_host_memory, {}),
    (modules.test_sequence_parallel_layers_scatter_their_sums, {"on_host": False}),
    (resharding.test_within_a_mesh, {}),
    (resharding.test_between_meshes, {}),
    (resharding.test_dtypes_that_gloo_refuses, {"dtype": torch.float8_e4m3fn}),
    (reductions.test_max_and_min_keep_the_nan_of_any_rank, {"dtype": torch.bfloat16}),
    (reductions.test_reductions_over_axes_that_are_not_adjacent, {}),
    (reductions.test_mean_and_variance_take_one_collective_and_do_not_cancel, {}),
    (reductions.test_a_contracted_axis_adds_the_bias_once, {"dtype": torch.bfloat16}),
    (reductions.test_softmax_and_cross_entropy_over_a_sharded_vocabulary, {}),
    (streams.test_each_chunk_is_reduced_while_the_next_is_multiplied, {}),
]


def cases(*lists):
    named = [pytest.param(*x, id=x[0].__name__.removeprefix("test_")) for xs in lists for x in xs]
    return pytest.mark.parametrize(("body", "arguments"), named)


@cases(EITHER, ONE_RANK)
def test_nccl_with_one_rank(body, arguments):
    run_on(1, body, backend="nccl", device="cuda", **arguments)


@cases(EITHER, TWO_RANKS)
def test_gloo_with_two_ranks_on_one_gpu(body, arguments):
    run_on(2, body, device="cuda", **arguments)


def test_experts_on_two_ranks_on_one_gpu():
    experts.check_on_ranks(2, "cuda")
