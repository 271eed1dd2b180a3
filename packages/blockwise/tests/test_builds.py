"""The package copes with what a machine lacks."""

import pytest
import qkit_blockwise as qb
import torch
from helpers import assert_same
from qkit_blockwise import _ops
from qkit_blockwise._runtime import native
from qkit_blockwise._runtime.warning import warn_slow


@pytest.fixture
def builds(monkeypatch):
    """Sets the builds that this processor seems to run."""

    def forget():
        native.library.cache_clear()
        warn_slow.cache_clear()
        _ops.OPS.clear()

    def pretend(*names):
        monkeypatch.setattr(native, "supported_builds", lambda: names)
        forget()

    yield pretend
    forget()


def test_an_older_processor_gets_the_build_it_can_run(builds, monkeypatch):
    builds("portable")
    assert native.library()._name.endswith("portable.so")
    monkeypatch.setenv("QKIT_CPU_BUILD", "avx512")
    builds("portable")
    with pytest.raises(ValueError, match="QKIT_CPU_BUILD must be one of 'portable', got 'avx512'"):
        qb.quantize_nf4(torch.ones(64))


def test_without_the_libraries_it_warns_once_and_gives_the_same(builds):
    x = torch.randn(300)
    want = qb.quantize_nf4(x)[0]
    builds()
    with pytest.warns(qb.SlowPathWarning, match="without a C.. compiler") as caught:
        got = qb.quantize_nf4(x)[0], qb.quantize_nf4(x)[0]
    assert len(caught) == 1
    assert_same(got, (want, want))
