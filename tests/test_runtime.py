"""`_runtime`: its copies, its table of cards, and what a device with no kernels gets."""

import importlib
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import qkit_blockwise
import qkit_codebooks
import qkit_layouts
import qkit_routing
import torch
from qkit_codebooks._gpu.cuda.matmul import plan_decode
from qkit_codebooks._runtime import _compat, cards, nvrtc
from qkit_modules.cli.doctor import diagnosis

ROOT = Path(__file__).parent.parent
GPU = torch.device("cuda", 0)
OPS = {
    name: importlib.import_module(f"{name}.decoding.ops" if name == "qkit_modules" else f"{name}._ops").OPS
    for name in sorted(path.name for path in ROOT.glob("packages/*/src/qkit_*"))
}


def forget():
    for name, ops in OPS.items():
        ops.clear()
        importlib.import_module(f"{name}._runtime.cards").card_of.cache_clear()
        importlib.import_module(f"{name}._runtime.warning").warn_slow.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    """Makes torch report a GPU of this compute capability. Under ROCm it reports no limit on shared memory."""

    def pretend(major, minor, shared_bytes=None, card=""):
        limit = {"shared_memory_per_block_optin": shared_bytes} if shared_bytes else {}
        found = SimpleNamespace(name="a GPU", major=major, minor=minor, multi_processor_count=46, **limit)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
        monkeypatch.setattr(torch.version, "hip", None if shared_bytes else "7.1")
        monkeypatch.setenv("QKIT_CARD", card)
        forget()

    forget()
    yield pretend
    forget()


@pytest.mark.parametrize(
    ("folder", "source", "count"), [("_runtime", "codebooks", 5), ("_gpu/cuda/ring", "layouts", 2)]
)
def test_every_package_ships_the_same_bytes(folder, source, count):
    folders = list(ROOT.glob(f"packages/*/src/*/{folder}"))
    copies = [{path.name: path.read_bytes() for path in folder.glob("*.*")} for folder in folders]
    assert len(copies) == count
    assert all(copy == copies[0] for copy in copies), f"edit the copy in qkit-{source}, and run `nox -s runtime`"


def test_a_real_card_has_its_own_sizes_and_the_features_of_its_generation(pretend):
    pretend(8, 6, 101_376)
    assert cards.card_of(GPU) == cards.Card("sm_86", 86, 46, 101_376)
    pretend(12, 1, 101_376)  # it is not in the table
    assert cards.card_of(GPU) == cards.Card("sm_121", 121, 46, 101_376, clusters=True, pdl=True, fp8=True)


def test_hopper_can_stand_in_for_older_cards_only(pretend):
    pretend(9, 0, 232_448, "sm_86")
    assert cards.card_of(GPU) == cards.Card("sm_86", 86, 82, 101_376, emulated=True)
    pretend(9, 0, 232_448, "sm_90")
    assert cards.card_of(GPU) == cards.Card("sm_90", 90, 46, 232_448, True, True, True)
    for real, name in ((9, 0, 232_448), "sm_120"), ((9, 0, 232_448), "86"), ((8, 6, 101_376), "sm_80"):
        pretend(*real, name)
        with pytest.raises(ValueError, match=rf"QKIT_CARD must name a card .*\(sm_75, .*got '{name}'"):
            cards.card_of(GPU)


def test_a_launch_past_a_cards_limits_is_refused():
    card = cards.CARDS["sm_86"]
    card.check_launch("decode", 101_376, pdl=False)
    with pytest.raises(RuntimeError, match="decode needs 106,496 bytes of shared memory, but sm_86 allows 101,376"):
        card.check_launch("decode", 106_496, pdl=False)
    with pytest.raises(RuntimeError, match="feature of Hopper that sm_86 lacks"):
        card.check_launch("matmul", 0, pdl=True)
    with pytest.raises(RuntimeError, match="feature of Hopper that sm_100 lacks"):
        cards.CARDS["sm_100"].check_launch("tall", 0, pdl=True, needs_hopper=True)


@pytest.mark.parametrize(
    ("gpu", "device", "reason"),
    [
        ((9, 0), GPU, "this is an AMD GPU under ROCm"),  # gfx90a
        ((7, 5, 65_536), GPU, "sm_80 or later, and this is sm_75"),
        ((6, 1, 49_152), GPU, "sm_80 or later, and this is sm_61"),
        ((9, 0), torch.device("mps", 0), "no kernels for mps devices"),
    ],
)
def test_a_device_with_no_kernels_gets_the_references_and_is_told_once(gpu, device, reason, pretend, recwarn):
    pretend(*gpu)
    warnings.simplefilter("always")
    for ops in [*OPS.values()] * 2:
        assert ops[device].__name__.endswith(".reference")
    assert [reason in str(each.message) for each in recwarn] == [True] * 5
    paths = diagnosis(device).splitlines()[2:]
    assert len(paths) >= 13
    assert all("PyTorch, slowly" in line and reason in line for line in paths)


def test_the_doctor_gives_an_rtx_card_the_tuned_kernels(pretend):
    pretend(8, 9, 101_376)
    assert "sm_89" in (said := diagnosis(GPU)).splitlines()[1]
    assert re.search(r"MXFP4 matmul +CUDA C\+\+", said)


@pytest.mark.parametrize("name", OPS)
def test_one_filter_covers_every_package_and_each_category_only_its_own(name, pretend):
    def caught(**ignored):
        forget()
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", **ignored)
            assert all(ops[torch.device("xpu")] for ops in OPS.values())
        return {each.category.__module__.partition(".")[0] for each in found}

    assert caught(message="qkit slow path") == set()
    assert caught(category=importlib.import_module(name).SlowPathWarning) == OPS.keys() - {name}


class OnApple(torch.Tensor):
    """Stands for a tensor on an Apple GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("mps", 0)
    is_mps = True


@pytest.mark.filterwarnings("ignore:qkit slow path")
def test_on_an_apple_gpu_an_op_goes_through_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: t.as_subclass(torch.Tensor))
    to = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda t, *a, **k: t.as_subclass(OnApple) if a == (OnApple.device,) else to(t, *a, **k)
    )
    x = torch.randn(4, 64, 1)
    for op, arguments in (
        (torch.ops.qkit_layouts.quantize, (x, "e2m1", "mse", "even")),  # its reference needs float64 and float8
        (torch.ops.qkit_blockwise.encode, (x, None, "nf4", 64)),
        (torch.ops.qkit_codebooks.hadamard, (x[..., 0], True)),
        (torch.ops.qkit_routing.route, (x[..., 0], None, None, 4, 2, 1)),
    ):
        got, want = op(arguments[0].as_subclass(OnApple), *arguments[1:]), op(*arguments)
        got, want = ([each] if torch.is_tensor(each) else each for each in (got, want))
        assert {type(tensor) for tensor in got} == {OnApple}
        assert all(map(torch.equal, got, want))


def test_a_lazy_negation_counts_wherever_the_dispatcher_is_skipped():
    def lazily(tensor):
        return torch._neg_view(-tensor)

    x, bias = torch.randn(2, 64), torch.randn(32)
    packed, state = qkit_blockwise.quantize_nf4(torch.randn(32, 64))
    want = qkit_blockwise.matmul_4bit(x, packed, state, bias=bias)
    assert torch.equal(qkit_blockwise.matmul_4bit(lazily(x), packed, state, bias=bias), want)
    assert torch.equal(qkit_blockwise.matmul_4bit(x, packed, state, bias=lazily(bias)), want)
    state.absmax = lazily(state.absmax)
    assert torch.equal(qkit_blockwise.matmul_4bit(x, packed, state, bias=bias), want)
    assert torch.equal(qkit_routing.routing(lazily(x), 2)[1].src_indx, qkit_routing.routing(x, 2)[1].src_indx)
    assert torch.equal(qkit_layouts.quantize_mx(lazily(x))[0], qkit_layouts.quantize_mx(x)[0])
    assert torch.equal(qkit_codebooks.hadamard(lazily(x)), qkit_codebooks.hadamard(x))

    def stepped(of_parameter, of_gradient):
        parameter = torch.nn.Parameter(of_parameter(x.clone()))
        optimizer = qkit_blockwise.optim.AdamW8bit([parameter], lr=0.1, min_8bit_size=0)
        for gradient in x.flip(0), of_gradient(x.flip(1)):  # the second step may repeat the first one's plan
            parameter.grad = gradient
            optimizer.step()
        return parameter.detach().resolve_neg()

    for changes in (lazily, torch.clone), (torch.clone, lazily):
        assert torch.equal(stepped(*changes), stepped(torch.clone, torch.clone))


def test_the_profiler_sees_an_op_that_eager_calls_reach_directly():
    with torch.autograd.profiler.profile() as profile:
        qkit_routing.routing(torch.randn(3, 8), 2)
    assert "qkit_routing::route" in {event.name for event in profile.function_events}


def test_a_private_function_that_has_gone_says_so_when_called():
    gone = _compat.private("_C._never_existed")
    with pytest.raises(ImportError, match=r"needs torch\._C\._never_existed.*tested on torch 2\.11 to"):
        gone()


def test_a_damaged_binary_in_the_cache_is_built_again(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings", reason="this build of torch brings no NVRTC")
    monkeypatch.setenv("QKIT_CACHE_DIR", str(tmp_path))
    card = cards.CARDS["sm_86"]
    kernel = plan_decode(qkit_codebooks.Code(16, 2, 2, "lattice", 9), torch.float16, torch.float16, card)
    binary = nvrtc.build(kernel, card)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert nvrtc.build(kernel, card) == binary
    assert path.read_bytes() == whole
    assert b".target sm_86" in nvrtc.build(kernel, card._replace(emulated=True))
