"""With `zero.overlap_param_gather`, the update's all-gathers end in the next forward pass, or at any earlier read."""

import copy
import io

import torch

from phalanx.distributed.transports import torch_backends
from support.models import CASES
from support.parity import check_parity, engine_for, share
from support.ranks import run_ranks

OVERLAP = {"overlap_param_gather": True}


def reloaded(tensor):
    torch.save(tensor.data, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = [
    lambda weight: weight + 0,
    lambda weight: torch.cat([weight]),
    lambda weight: weight.data.clone(),
    lambda weight: torch.from_numpy(weight.detach().numpy().copy()),
    lambda weight: torch.from_dlpack(weight.detach()).clone(),
    lambda weight: torch.tensor(weight.tolist()),
    lambda weight: torch.mul(torch.ones(()), other=weight),
    copy.deepcopy,
    reloaded,
]


def every_read_sees_the_new_weights():
    """On the strict transport, weights that are still on their way hold NaN."""
    torch_backends._DIRECT_BYTES = 0
    case = CASES["llama"]
    with engine_for(case, config={"zero": {"stage": 1, **OVERLAP}}) as engine:
        batch, model = share(case.batches([4])[0], engine), engine.model
        gathers, weight = engine._open_parts().zero.arriving._gathers, model.lm_head.weight
        for read in READERS:
            engine.train_step(*batch)
            assert gathers
            assert torch.equal(read(weight), engine.full_state_dict()["lm_head.weight"])
        engine.train_step(*batch)
        left = []
        model.model.layers[0].register_forward_hook(lambda *_: left.append(len(gathers)))
        engine.train_step(*batch)
        assert left[0] > 0  # the first block has run beside the all-gathers of the later ones
        held = model.state_dict()
        engine.train_step(*batch)
        assert not gathers
        torch.testing.assert_close(dict(held), dict(engine.full_state_dict()), rtol=0, atol=0)
        del held
        engine.train_step(*batch)
        assert gathers
    assert all(type(p) is torch.nn.Parameter and p.isfinite().all() for p in model.parameters())
    layouts = [{"config": {"zero": {"stage": 2, **OVERLAP}, "micro_batch_size": 2}}]
    check_parity(CASES["gpt2"], [*layouts, {"transport": "torch", "config": {"zero": {"stage": 1, **OVERLAP}}}])
    check_parity(CASES["convnet"], layouts)


def test_every_read_sees_the_new_weights():
    run_ranks(2, every_read_sees_the_new_weights)
