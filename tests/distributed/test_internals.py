"""Fails when a DeepSpeed release moves something that distributed/internals.py relies on."""

import pytest
import torch

from ds_train.commands.train.preflight import preflight
from ds_train.distributed import internals
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.watchdog import Watchdog, _collectives_begun
from ds_train.trainer.build import build_trainer
from ds_train.trainer.run import Run
from tests.helpers import run_ranks

pytestmark = pytest.mark.timeout(200)


def check_internals(overrides):
    import deepspeed
    from deepspeed.runtime.zero import partitioned_param_coordinator as coordinator
    from deepspeed.runtime.zero import stage3
    from deepspeed.utils import safe_get_full_fp32_param

    assert "get_all_parameters" in vars(coordinator), "remember_walks would replace nothing"
    assert "reduce_scatter_coalesced" in vars(stage3), "coalesce_without_slicing would too"
    recipe, zero = preflight("lumina/tiny", overrides)
    watchdog = Watchdog(Ranks.from_environment(), recipe.run).__enter__()
    trainer = build_trainer(Run.open(recipe, zero, watchdog, []), watchdog)
    engine, stage = trainer.engine, trainer.engine.zero_optimization_stage()
    assert deepspeed.comm.comm.cdb.shm_comm_op is None, "the shared-memory operator was built"
    parameters = list(engine.module.parameters())
    for group in torch.distributed.distributed_c10d._world.pg_map:
        assert group._get_backend(torch.device("cpu")).options._timeout.days == 1
    assert _collectives_begun() > 0 and not torch.backends.cuda.cudnn_sdp_enabled()
    if stage == 3:  # only a GPU calls it
        assert engine.optimizer._get_param_coordinator().wait_for_external_allgather_dependencies

    # Numbering each parameter's elements through our fragments must number the whole parameter.
    for parameter in parameters:
        assert internals.is_partitioned(parameter) == (stage == 3)
        if fragment := internals.fragment(engine, parameter):
            assert any(fragment.master is master for master, _ in internals.masters(engine))
            values = fragment.master.data[fragment.in_master]
            values.copy_(torch.arange(len(values)) + fragment.start)
    internals.publish_masters(engine)
    for parameter in parameters:
        shape = internals.full_shape(parameter)
        expected = torch.arange(float(torch.Size(shape).numel())).view(shape)
        assert torch.equal(safe_get_full_fp32_param(parameter), expected)
        with deepspeed.zero.GatheredParameters(parameter):
            assert torch.equal(parameter, expected.to(parameter.dtype))
        if stage == 3:
            assert parameter.numel() == 0

    if engine.fp16_enabled():
        internals.restore_loss_scaler(
            engine, internals.loss_scaler_state(engine) | {"cur_scale": 8}
        )
        assert engine.optimizer.loss_scale == 8
    trainer._close()


@pytest.mark.parametrize(
    "settings",
    [
        ["deepspeed=zero3_hybrid", "train.precision=fp16"],
        ["deepspeed=zero3_offload"],
        ["deepspeed=zero2", "train.precision=fp16"],
        ["deepspeed=zero1", "train.precision=bf16"],
    ],
    ids=lambda settings: settings[0],
)
def test_fragments_address_deepspeeds_own_state(tmp_path, small, settings):
    outcome = run_ranks(3, check_internals, [*small, *settings, f"run.dir={tmp_path}"])
    assert outcome.status == 0, outcome.output
