import hashlib
import os
import subprocess
import sys

import pytest
import torch
from helpers import codebook_of, golden, load
from hypothesis import given
from hypothesis import strategies as st
from qkit_codebooks import Code, Codebook, default_table


@golden("table")
def test_golden_values(name, device):
    case = load(name, device)
    book = codebook_of(case)
    assert torch.equal(book.decode(case.states), case.values)
    assert hashlib.sha256(book.values(device).float().cpu().numpy().tobytes()).hexdigest() == case.sha256_full


@golden("default_tlut")
def test_golden_default_table(name):
    case = load(name, "cpu")
    table = default_table(Code(16, 2, case.V, "quantlut", case.tlut_bits))
    torch.testing.assert_close(table, case.tlut, rtol=0, atol=1e-4)


@golden("pack")
def test_golden_packing(name, device):
    case = load(name, device)
    book = Codebook(case.L, case.K, case.V, "quantlut", 4)
    assert torch.equal(book.pack(case.states), case.packed)
    assert torch.equal(book.unpack(case.packed, case.T), case.states)


def test_lattice_mode_is_the_documented_formula():
    a, b, table = 0xB87A, 0x1A215C3D, torch.rand(512, 2) + 1
    book = Codebook(16, 4, 2, "lattice", 9, table, multipliers=(a, b))
    for s in (0, 1, 255, 4097, 40000, 65535):
        signs = torch.tensor([-1 if s * b >> bit & 1 else 1 for bit in (15, 31)])
        assert torch.equal(book.decode(torch.tensor(s)), table[s * a % 65536 // 128] * signs)


@given(st.integers(2, 24), st.integers(1, 8), st.integers(1, 4), st.integers(0, 40), st.integers(0, 3))
def test_every_ring_is_a_path_that_packs_back(L, K, V, extra_steps, rows):
    L = min(max(L, K * V + 1), 24)
    K = min(K, (L - 1) // V)
    book, steps = Codebook(L, K, V, "quantlut", 4), -(-L // (K * V)) + extra_steps
    rings = ["".join(map(str, torch.randint(2, (steps * K * V,)).tolist())) for _ in range(rows)]
    windows = [[int((2 * ring)[t * K * V :][:L], 2) for t in range(steps)] for ring in rings]
    states = torch.tensor(windows, dtype=torch.int32).view(rows, steps)
    packed = book.pack(states)
    bits = ["".join(f"{word & 0xFFFF:016b}" for word in row) for row in packed.tolist()]
    assert bits == [ring + "0" * (-len(ring) % 16) for ring in rings]
    assert torch.equal(book.unpack(packed, steps * V), states)


@pytest.mark.parametrize("arguments", [(10, 2, 2, "lut", 10), (16, 2, 2, "quantlut", 9), (16, 2, 2, "quantlut_sym", 9)])
def test_fault_3_default_tables_have_their_shape_and_repeat(arguments):
    first = Codebook(*arguments).tlut
    state = torch.manual_seed(1).get_state()
    assert first.shape == (1 << arguments[4], 2)
    assert torch.equal(first, Codebook(*arguments).tlut)
    assert torch.equal(torch.get_rng_state(), state)


def test_fault_4_default_table_needs_no_file_and_no_search(tmp_path):
    script = "import qkit_codebooks as q; print(q.Codebook(16, 2, 2, 'quantlut_sym', 9).tlut.tolist())"
    folders = dict.fromkeys(("TMPDIR", "HOME", "XDG_CACHE_HOME"), str(tmp_path))
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | folders, capture_output=True, check=True)
    table = Codebook(16, 2, 2, "quantlut_sym", 9).tlut
    assert done.stdout.decode().strip() == str(table.tolist())
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert table.float().std(correction=0).item() == pytest.approx((15 / 16) ** 0.5, rel=1e-3)


def test_fault_5_search_and_dtype_follow_the_table(device):
    book, x = Codebook(10, 2, 2, "lut", 10, torch.randn(1024, 2)).to(device), torch.randn(8, 256, device=device)
    book.quantize(x)
    for change in (lambda: book.tlut.copy_(book.tlut.flip(0)), lambda: setattr(book, "tlut", -book.tlut)):
        change()
        assert (book.decode(book.quantize(x)[1]).flatten(1) - x).square().mean() < 0.1
    assert book.half().tlut.dtype == torch.float16


def test_fault_6_packing_refuses_what_it_would_alter():
    book = Codebook(4, 2, 1, "quantlut", 4)
    assert book.pack(torch.tensor([0b1011, 0b1100, 0b0001, 0b0110])).item() & 0xFFFF == 0xB100
    with pytest.raises(ValueError, match=r"tail-biting.*\[0, 3\]"):
        book.pack(torch.tensor([[0b1011, 0b1100, 0b0001, 0b0111]]))
    with pytest.raises(ValueError, match="at least L=4 bits at K=2, got 1"):
        book.pack(torch.tensor([[0]]))
    assert book.pack(torch.empty(0, 4, dtype=torch.int32)).shape == (0, 1)
    assert book.unpack(torch.empty(0, 1, dtype=torch.int16), 4).shape == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, 2, 2, "lut", 4), "K \\* V must be less than L, got K=2, V=2, L=4"),  # fault 6
        ((16, 2, 2, "quantlut_sym", 16), "tlut_bits .* between 1 and 15, got 16"),  # fault 3
        ((25, 2, 1, "3inst", 0), "L must be between 2 and 24, got 25"),
        ((16, 0, 1, "3inst", 0), "K must be at least 1, got 0"),
        ((16, 2.5, 1, "3inst", 0), "K must be an integer, got 2.5"),
        ((16, 2, 2, "3inst", 0), "V of decode_mode '3inst' .* got 2"),
        ((16, 2, 1, "3inst", 9), "tlut_bits .* got 9"),
        ((10, 2, 1, "lut", 9), "tlut_bits .* between 10 and 10, got 9"),
        ((16, 2, 1, "hyb", 9), "decode_mode must be one of .* got 'hyb'"),
        ((16, 2, 1, "1mad", 0, torch.zeros(1, 1)), "tlut must be None"),
        ((16, 2, 2, "quantlut", 9, torch.zeros(512)), r"tlut must have shape \[512, 2\], got \[512\]"),
    ],
)
def test_impossible_parameters(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Codebook(*arguments)


def test_bad_states_and_words():
    book = Codebook(8, 2, 1, "1mad", 0)
    for state in (-1, 256):
        with pytest.raises(ValueError, match=rf"states must lie in \[0, 256\), got {state}"):
            book.decode(torch.tensor([0, state]))
    with pytest.raises(TypeError, match="states must be an integer tensor"):
        book.decode(torch.zeros(1))
    with pytest.raises(ValueError, match=r"packed must have shape \[..., 2\] for T=16, got \[1, 3\]"):
        book.unpack(torch.zeros(1, 3, dtype=torch.int16), 16)
