"""The optimizers as `torch.optim.Optimizer`s."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from helpers import DEVICE, FAMILIES, assert_near, assert_same, parameters, randn, train
from qkit_blockwise import optim


def widths(optimizer):
    return [8 * optimizer.state[p]["state1"].itemsize for group in optimizer.param_groups for p in group["params"]]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


@pytest.mark.parametrize("name", [name for name in optim.__all__ if name != "GlobalOptimManager"])
def test_every_name_steps_at_its_width(name):
    ps = parameters((4096,), (4095,))
    optimizer = train(getattr(optim, name)(ps, lr=0.01), 1)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert widths(optimizer) == [8 if name.endswith("8bit") else 32, 32]
    plain = parameters((4096,), (4095,))
    family = getattr(optim, name.removeprefix("Paged").removesuffix("8bit").removesuffix("32bit"))
    train(family(plain, lr=0.01, optim_bits=widths(optimizer)[0]), 1)
    assert_same(ps, plain)
    assert type(pickle.loads(pickle.dumps(optimizer))) is type(optimizer)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("bits", [8, 32])
def test_a_resumed_run_equals_an_unbroken_one(family, bits):
    def start():
        ps = parameters((70, 61), (5,), dtype=torch.bfloat16)
        return ps, FAMILIES[family](ps, optim_bits=bits, weight_decay=0.01, stochastic_rounding=True)

    (ps, unbroken), (qs, resumed) = start(), start()
    saved = through_a_file(train(unbroken, 3).state_dict())
    kept = copy.deepcopy(saved)
    for p, q in zip(ps, qs, strict=True):
        q.data.copy_(p)
    resumed.load_state_dict(resumed.state_dict())  # before any step, too
    resumed.load_state_dict(saved)
    assert_same(train(resumed, 3, 3).state_dict()["state"], train(unbroken, 3, 3).state_dict()["state"])
    assert_same(qs, ps)
    assert_same(saved["state"], kept["state"])


def test_tables_are_held_once_and_saved_apart():
    def addresses(states):
        return {state[key].data_ptr() for state in states for key in ("qmap1", "qmap2")}

    optimizer = train(optim.AdamW8bit(parameters((4096,), (5000,), (4100,))), 1)
    saved = optimizer.state_dict()
    assert len(addresses(state["__bnb_optimizer_quant_state__"] for state in saved["state"].values())) == 6
    optimizer.load_state_dict(saved)
    assert len(addresses(optimizer.state.values())) == 2


def test_groups_have_their_own_widths_and_settings():
    ps, (alone,) = parameters((4096,), (4096,), (10,), (10,)), parameters((4096,))
    groups = [{"params": ps[:1], "optim_bits": 32, "momentum": 0.5}, {"params": ps[1:3]}]
    optimizer = optim.SGD8bit(groups, 0.1, 0.9)
    optimizer.add_param_group({"params": ps[3], "min_8bit_size": 0})
    assert widths(train(optimizer, 2)) == [32, 8, 32, 8]
    train(torch.optim.SGD([alone], 0.1, 0.5), 2)
    assert_near(ps[0], alone)


def test_overrides_as_the_transformers_trainer_makes_them():
    model = torch.nn.ModuleList([torch.nn.Embedding(64, 64), *(torch.nn.Linear(64, 64, bias=False) for _ in range(2))])
    manager = optim.GlobalOptimManager.get_instance()
    manager.register_parameters(model.parameters())
    manager.override_config(model[2].weight, "lr", 0.0)
    optimizer = optim.AdamW(model.to(DEVICE).parameters(), optim_bits=8, is_paged=True)
    manager.register_module_override(model[0], "weight", {"optim_bits": 32})
    before = [p.clone() for p in model.parameters()]
    assert widths(train(optimizer, 1)) == [32, 8, 8]
    assert [torch.equal(*pair) for pair in zip(before, model.parameters(), strict=True)] == [False, False, True]
    alive = [weakref.ref(p) for p in model.parameters()]
    del model, optimizer, before
    gc.collect()
    assert not any(reference() is not None for reference in alive)


@pytest.mark.parametrize("lr", [float, torch.tensor])
def test_schedulers_and_closures(lr):
    def run(make):
        (p,) = parameters((50,))
        optimizer = make([p], lr=lr(0.1))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)  # it cycles beta1 too

        def closure():
            optimizer.zero_grad()
            (loss := (p - 3).square().sum()).backward()
            return loss

        return torch.stack([(optimizer.step(closure), scheduler.step())[0] for _ in range(9)])

    assert_near(run(optim.AdamW), run(torch.optim.AdamW))


def test_a_schedule_may_end_just_below_zero():
    optimizer = optim.Lion(ps := parameters((9,)))
    optimizer.param_groups[0]["lr"] = -1e-20
    train(optimizer, 1)
    torch.testing.assert_close(ps, parameters((9,)))


def test_grad_scaler_unscales_and_skips():
    (p,), (q,) = parameters((4096,)), parameters((4096,))
    ours, plain, scaler = optim.SGD8bit([p], 0.1, 0.9), optim.SGD8bit([q], 0.1, 0.9), torch.amp.GradScaler(DEVICE)
    for factor in (1, torch.inf, 1):
        p.grad = q.grad = None
        scaler.scale(p.square().sum() * factor).backward()
        scaler.step(ours)
        scaler.update()
        if factor == 1:
            q.square().sum().backward()
            plain.step()
    assert_same(p, q)


def test_a_parameter_without_a_gradient_keeps_its_own_count():
    ps = parameters((9,), (9,))
    optimizer, start = optim.Adam(ps, lr=0.1), ps[1].clone()
    ps[0].grad = randn(9)
    optimizer.step()
    assert ps[1] not in optimizer.state
    ps[1].grad = randn(9)
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in ps] == [2, 1]
    assert_near(ps[1], start - 0.1 * ps[1].grad.sign())


CHANGES = {
    "new storage": lambda p, state: setattr(p, "data", p.data.clone()),
    "strides": lambda p, state: setattr(p, "data", p.data.T),
    "dtype": lambda p, state: setattr(p, "data", p.data.view(torch.float16)),
    "state": lambda p, state: state.update(state1=state["state1"].flip(0)),
    "count": lambda p, state: state.update(step=50),
    "override": lambda p, state: optim.GlobalOptimManager.get_instance().override_config(p, "lr", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_step_notices_what_changed_since_the_last(change):
    ps = parameters((64, 64), (64, 64), dtype=torch.bfloat16)
    optimizer = train(optim.Adam8bit(ps, lr=0.1), 2)
    CHANGES[change](ps[1], optimizer.state[ps[1]])
    twin = copy.deepcopy(optimizer)
    qs = twin.param_groups[0]["params"]
    if change == "override":
        CHANGES[change](qs[1], None)
    for each in (optimizer, twin):
        for p in each.param_groups[0]["params"]:
            p.grad, p.grad_dtype = None, p.dtype
        train(each, 1, 2)
    assert_same(ps, qs)


def test_a_step_keeps_no_gradient_alive():
    optimizer = train(optim.Adam8bit(ps := parameters((4096,))), 2)
    gradient = weakref.ref(ps[0].grad)
    optimizer.zero_grad()
    assert gradient() is None


def test_channels_last_stays_so():
    (plain,) = parameters((16, 32, 3, 3))
    p = torch.nn.Parameter(plain.detach().contiguous(memory_format=torch.channels_last))
    address = p.data_ptr()
    assert_same(train(optim.Adam8bit([p]), 2).state[p], train(optim.Adam8bit([plain]), 2).state[plain])
    assert_same(p, plain)
    assert p.is_contiguous(memory_format=torch.channels_last)
    assert p.data_ptr() == address


def test_autograd_notices_a_step():
    ps = parameters((9,))
    loss = ps[0].square().sum()
    train(optim.Lion(ps), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_8_bits_learn_as_well_as_32():
    def final_loss(make):
        torch.manual_seed(0)
        x, model = (
            randn(512, 64),
            torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64)),
        )
        y, optimizer = (
            (x @ randn(64, 64) / 8).tanh() + 0.2 * randn(512, 64),
            make(model.to(DEVICE).parameters(), lr=3e-3),
        )
        for _ in range(150):
            optimizer.zero_grad()
            (loss := (model(x) - y).square().mean()).backward()
            optimizer.step()
        return loss.item()

    assert final_loss(optim.AdamW8bit) == pytest.approx(final_loss(torch.optim.AdamW), rel=0.01)


REFUSALS = {
    "amsgrad must be False": lambda ps: optim.Adam8bit(ps, amsgrad=True),
    "maximize must be False": lambda ps: optim.Adam([{"params": ps, "maximize": True}]),
    "centered must be False": lambda ps: optim.RMSprop(ps, centered=True),
    "momentum must be 0": lambda ps: optim.RMSprop([{"params": ps, "momentum": 0.9}]),
    "nesterov needs momentum": lambda ps: optim.SGD(ps, 0.1, nesterov=True),
    "args must be None": lambda ps: optim.Lion(ps, args=object()),
    "optim_bits must be one of": lambda ps: optim.Adam(ps, optim_bits=16),
    "optim_bits must be 32 for Adam32bit": lambda ps: optim.Adam32bit(ps, optim_bits=8),
    "betas must have 3 values": lambda ps: optim.AdEMAMix(ps, betas=(0.9, 0.99)),
    "beta1 must be at least 0 and below 1": lambda ps: optim.Adam(ps, betas=(1.0, 0.9)),
    "eps must be finite": lambda ps: optim.Adam(ps, eps=-1),
    "lr must be finite": lambda ps: optim.Adam(ps, lr=torch.nan),
    "t_alpha must be at least 0": lambda ps: optim.AdEMAMix(ps, t_alpha=-1),
    "percentile_clipping": lambda ps: optim.Adam(ps, percentile_clipping=5),
    "an overridden setting": lambda ps: optim.GlobalOptimManager.get_instance().override_config(ps, "bits", 8),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refused_arguments(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message](parameters((4,)))


@pytest.mark.parametrize("message", ["a parameter must have dtype", "dense tensor", "absmax2 must have 16 elements"])
def test_a_refused_step_changes_nothing(message):
    ps = parameters((4096,), (4096,))
    optimizer = train(optim.Adam8bit(ps), 1)
    if "dtype" in message:
        ps[1].data = ps[1].data.double()
    elif "dense" in message:
        ps[1].grad = ps[1].grad.to_sparse()
    else:
        optimizer.state[ps[1]]["absmax2"] = randn(3)
    before = copy.deepcopy((ps[0], optimizer.state[ps[0]]))
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.step()
    assert_same((ps[0], optimizer.state[ps[0]]), before)
