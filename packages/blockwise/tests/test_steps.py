"""The arithmetic of optimizer steps, on every set of kernels."""

import pytest
import qkit_blockwise as qb
import torch
from helpers import DEVICE, FAMILIES, assert_near, assert_same, on_reference, parameters, randn, shifted, strided, train
from qkit_blockwise import optim


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.bfloat16), (8, torch.float32), (32, torch.float16)])
def test_a_step_on_many_tensors_matches_the_reference(backend, family, bits, dtype):
    def run():
        torch.manual_seed(0)
        ps = parameters((0,), (), (7, 37), (2, 2304), (48,), (4097,), dtype=dtype)
        options = {"min_8bit_size": 0, "weight_decay": 0.1, "skip_zeros": dtype == torch.float32}
        optimizer = FAMILIES[family](ps, optim_bits=bits, **options)
        for p in ps:
            p.grad = randn(*p.shape, dtype=dtype).relu()
        with on_reference():
            optimizer.step()
        for p in ps:
            p.grad = randn(*p.shape, dtype=dtype).round(decimals=1)
        optimizer.step()
        return ps, [optimizer.state[p] for p in ps]

    got = run()
    with on_reference():
        want = run()
    assert_same(got[1], want[1])
    torch.testing.assert_close(got[0], want[0], rtol=2 * torch.finfo(dtype).eps, atol=2e-8)


def test_each_of_many_tensors_gets_its_own_clip(backend):
    shapes = [(16 * (1 + i % 5),) for i in range(35)]
    together, apart = parameters(*shapes), parameters(*shapes)
    train(optim.LAMB8bit(together, min_8bit_size=0, max_unorm=0.1), 1)
    with on_reference():
        train(optim.LAMB8bit([{"params": [p]} for p in apart], min_8bit_size=0, max_unorm=0.1), 1)
    torch.testing.assert_close(together, apart, rtol=1e-6, atol=1e-8)


TWINS = [
    (optim.AdamW, torch.optim.AdamW, {}),
    (optim.SGD, torch.optim.SGD, {}),
    (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    (optim.RMSprop, torch.optim.RMSprop, {"alpha": 0.9}),
    (optim.Adagrad, torch.optim.Adagrad, {"lr_decay": 0.3, "initial_accumulator_value": 2.0}),
    (lambda ps, **options: optim.LAMB(ps, adam_w_mode=False, max_unorm=0, **options), torch.optim.Adam, {}),
]


@pytest.mark.parametrize(("ours", "theirs", "options"), TWINS)
def test_32_bits_follow_torch(backend, ours, theirs, options):
    (start,), (a,), (b,) = (parameters((300,)) for _ in range(3))
    train(ours([a], lr=0.05, weight_decay=0.1, **options), 4)
    train(theirs([b], lr=0.05, weight_decay=0.1, **options), 4)
    assert_near(a - start, b - start, 2e-5)


def stepped(make, values, *grads):
    p = torch.nn.Parameter(values.clone())
    optimizer = make([p])
    for p.grad in grads:
        optimizer.step()
    return p.detach(), optimizer.state[p]


def test_lamb_without_bias_correction():
    p, _ = stepped(
        lambda ps: optim.LAMB(ps, lr=1.0, bias_correction=False, max_unorm=0), 0 * randn(4), 1 + 0 * randn(4)
    )
    assert_near(p, torch.full_like(p, -0.1 / 0.001**0.5))


def test_8bit_adagrad_starts_from_its_initial_value():
    p, _ = stepped(
        lambda ps: optim.Adagrad8bit(ps, lr=1.0, initial_accumulator_value=3.0), 0 * randn(4096), 1 + 0 * randn(4096)
    )
    assert_near(p, torch.full_like(p, -0.5))


@pytest.mark.parametrize("bits", [8, 32])
def test_lion_only_decays_where_there_is_no_gradient(backend, bits):
    start, grad = randn(4096), randn(4096).relu()
    p, _ = stepped(lambda ps: optim.Lion(ps, lr=0.1, weight_decay=0.5, optim_bits=bits), start, grad, 0 * grad)
    assert_near(p[grad == 0], start[grad == 0] * 0.95**2)
    assert_near(p[grad > 0.01], (start[grad > 0.01] * 0.95 - 0.1) * 0.95 - 0.1)


def test_v_never_rounds_to_zero_under_a_living_m(backend):
    grad = torch.zeros(4096, device=DEVICE)
    grad[0], grad[1] = 1, 3e-4
    p, state = stepped(optim.Adam8bit, 0 * grad, grad, grad.round())
    assert state["state2"][1:3].tolist() == [1, 0]
    assert 1e-3 < -p[1] < 2e-3  # 32 bits give 1.7e-3


@pytest.mark.parametrize("family", ["LAMB", "LARS"])
@pytest.mark.parametrize("bits", [8, 32])
def test_the_first_step_is_clipped_unless_the_tensor_is_zero(backend, family, bits):
    start, grad = randn(4096) / 100, randn(4096)

    def make(ps):
        return FAMILIES[family](ps, lr=0.5, max_unorm=0.1, optim_bits=bits)

    correction = 0.001**0.5 / 0.1 if family == "LAMB" else 1
    assert_near((stepped(make, start, grad)[0] - start).norm(), 0.5 * 0.1 * correction * start.norm(), 1e-4)
    assert_near(stepped(make, 0 * start, grad)[0], -0.5 * (grad.sign() if family == "LAMB" else grad), 1e-3)


@pytest.mark.parametrize("family", ["AdamW", "AdEMAMix", "SGD", "Lion", "RMSprop"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_gradient_spoils_only_its_element(backend, family, bad):
    start, grad = randn(4096), randn(4096).index_fill(0, torch.tensor(300, device=DEVICE), 0)

    def make(ps):
        return FAMILIES[family](ps, optim_bits=8, weight_decay=0)

    want, want_state = stepped(make, start, grad)
    got, state = stepped(make, start, grad.masked_fill(grad == 0, bad))
    assert_same(state, want_state)
    assert_same(got.isfinite(), grad != 0)
    assert_same(got[grad != 0], want[grad != 0])


def test_skip_zeros_keeps_parameter_and_state(backend):
    start, first, second = randn(300), randn(300), randn(300).relu()

    def make(ps):
        return optim.AdamW(ps, skip_zeros=True, weight_decay=0.5)

    (before, old), (after, new) = stepped(make, start, first), stepped(make, start, first, second)
    for a, b in (before, after), (old["state1"], new["state1"]), (old["state2"], new["state2"]):
        assert_same(a == b, second == 0)


@pytest.mark.parametrize("size", [1e-42, 1e-19, 1e18])
def test_states_of_any_size_get_the_nearest_codes(backend, size):
    grad = randn(8192) * (3 * randn(8192)).exp().clamp(max=1) * size
    got = stepped(optim.Adam8bit, 0 * grad, grad)[1]
    with on_reference():
        assert_same(got, stepped(optim.Adam8bit, 0 * grad, grad)[1])


def test_stochastic_rounding_keeps_updates_too_small_for_bfloat16(backend):
    ones = torch.ones(8192, dtype=torch.bfloat16, device=DEVICE)

    def run(stochastic):
        return stepped(lambda ps: optim.SGD(ps, lr=2**-11, stochastic_rounding=stochastic), ones, *[ones] * 4)[0]

    assert_same(run(False), ones)
    moved = (1 - run(True).double()) * 2**8  # in units of the last place: binomial, of 4 draws at 1/8
    assert moved.mean().item() == pytest.approx(0.5, abs=0.03)
    assert moved.var().item() == pytest.approx(4 * 7 / 64, abs=0.04)
    with on_reference():
        assert_same((1 - run(True).double()) * 2**8, moved)


@pytest.mark.parametrize("layout", [strided, shifted])
def test_functions_take_any_layout_and_leave_the_gradient(backend, layout):
    def run(layout):
        torch.manual_seed(0)
        p, g = layout(randn(20, 32, dtype=torch.bfloat16)), layout(randn(20, 32))
        states = [layout(torch.zeros_like(p, dtype=torch.uint8)) for _ in range(2)]
        scales, tables = [layout(g.new_zeros(3)) for _ in range(2)], map(qb.create_dynamic_map, (True, False))
        lr = torch.tensor(0.1, device=DEVICE)
        qb.optimizer_update_8bit_blockwise(
            "adam", g, p, *states, 0.9, 0.99, 0, 0, 1e-8, 1, lr, *tables, *scales, 0.1, 0.5, rounding_seed=3
        )
        return p, g, states, scales

    got = run(layout)
    assert_same(got, run(torch.clone))
    torch.manual_seed(0)
    assert_near(got[0], randn(20, 32) * 0.99 - 0.1 * got[1].sign())
    assert_same(got[1], randn(20, 32))


def test_unorm_vec_receives_the_squared_norm():
    p, g, unorm = randn(100), randn(100), randn(1)
    qb.optimizer_update_32bit("lars", g, p, 0 * p, 0.9, 0, 1, 0.1, unorm_vec=unorm, max_unorm=0.02)
    assert_near(unorm[0], g.square().sum())


REFUSALS = {
    "optimizer_name must be one of": {"optimizer_name": "sgd"},
    "step must be an integer of at least 1": {"step": 0},
    "lr must be finite": {"lr": -1.0},
    "beta2 must be at least 0 and below 1": {"beta2": 1.0},
    "alpha must be 0, since adam has no use": {"alpha": 5.0},
    "max_unorm must be 0, since lion": {"optimizer_name": "lion", "max_unorm": 1.0},
    "state2 must be a tensor": {"state2": None},
    "state2 must be None": {"optimizer_name": "lion"},
    "state1 must have 600 elements": {"optimizer_name": "ademamix"},
    "state1 must have dtype torch.uint8": {"state1": torch.zeros(300)},
    "absmax2 must have 2 elements": {"absmax2": torch.zeros(1)},
    r"gradient must have shape \[300\]": {"g": torch.zeros(299)},
    "qmap2 must be create_dynamic_map": {"qmap2": torch.linspace(0, 1, 256)},
    "rounding_seed needs a bfloat16": {"rounding_seed": 1},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_change_nothing(message):
    named = {
        "optimizer_name": "adam",
        "beta1": 0.9,
        "beta2": 0.9,
        "beta3": 0,
        "alpha": 0,
        "eps": 1e-8,
        "step": 1,
        "lr": 1,
    }
    named |= {"g": torch.ones(300), "p": torch.ones(300)}
    for i in (1, 2):
        named |= {
            f"state{i}": torch.zeros(300).byte(),
            f"absmax{i}": torch.zeros(2),
            f"qmap{i}": qb.create_dynamic_map(i == 1),
        }
    named = {
        key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in (named | REFUSALS[message]).items()
    }
    with pytest.raises((ValueError, TypeError), match=message):
        qb.optimizer_update_8bit_blockwise(**named)
    assert (named["p"] == 1).all()
