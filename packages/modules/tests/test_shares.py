"""The arithmetic of vLLM's layers, which needs no vLLM."""

import sys
import types

import pytest
import torch
from qkit_modules import Experts, SlowPathWarning, load
from qkit_modules.formats import QuantizedWeight, format_named
from qkit_modules.integrations.vllm import register
from qkit_modules.integrations.vllm.checkpoint import Checkpoint, Undecoded
from qkit_modules.integrations.vllm.shares import Share, sealed_experts, sealed_lookup, sealed_product
from safetensors.torch import load_file
from tiny import rel, save_tiny

FORMATS = {"trellis": ("trellis", 3, "bytesum"), "exl3": ("exl3", 2), "nf4": ("nf4", 4), "mxfp4": ("mxfp4", 4)}


def random_weight(name, shape, experts=None, table=False):
    kind, bits, *code = FORMATS[name]
    format = (
        format_named(kind).plan_table(shape, bits, "fast")
        if table
        else format_named(kind).plan(shape, bits, "fast", *code)
    )
    if code or kind == "exl3":  # any bits are a matrix, which saves the search
        stored = format.stored_stack(experts) if experts else format.stored()
        tensors = {key: torch.randn(like.shape) / 4 for key, like in stored.items()}
        tensors["weight"] = torch.randint(-(2**15), 2**15, stored["weight"].shape, dtype=torch.int16)
        return QuantizedWeight(format, tensors, 0.0)
    if experts:
        return format.quantize_stack(torch.randn(experts, *shape) / 16, [None] * experts)
    return format.quantize(torch.randn(shape) / 16, None)


def dense(weight):
    return weight.format.dequantize(weight.tensors)


def whole(weight):
    return Share(weight, [range(weight.format.shape[0])], range(weight.format.shape[1]))


@pytest.fixture
def on(device):
    """A dtype and the device, and the error that this dtype allows."""
    return (
        ((torch.float32, torch.device(device)), 1e-3)
        if device == "cpu"
        else ((torch.bfloat16, torch.device(device)), 2e-2)
    )


@pytest.mark.parametrize("name", FORMATS)
def test_the_ranks_shares_make_the_whole_layer(name, on):
    (where, error), weight, halves = on, random_weight(name, (256, 256)), (range(128), range(128, 256))
    x = torch.randn(5, 256).to(where[0])
    want, x = x.float() @ dense(weight).T, x.to(where[1])
    columns, rows = (
        [Share(weight, [own], range(256)) for own in halves],
        [Share(weight, [range(256)], own) for own in halves],
    )
    assert [share.cut().weight.format.shape for share in columns + rows] == [(128, 256)] * 2 + [(256, 128)] * 2
    assert rel(torch.cat([sealed_product([share], *where)(x) for share in columns], 1).cpu(), want) < error
    parts = [sealed_product([share], *where)(own) for share, own in zip(rows, x.chunk(2, 1), strict=True)]
    assert rel(sum(parts).cpu(), want) < error


def test_a_layer_that_cannot_be_cut_is_kept_whole_and_says_so(on):
    (where, error), weight = on, random_weight("exl3", (384, 128))
    x, want = torch.randn(3, 128).to(*where[::-1]), dense(weight).to(where[1])
    with pytest.warns(SlowPathWarning, match=r"\[384, 128\] in exl3 cannot be cut between 2 ranks"):
        fused = sealed_product([Share(weight, [range(128, 256), range(320, 384)], range(128))], *where)
    assert rel(fused(x), x.float() @ torch.cat([want[128:256], want[320:]]).T) < error
    with pytest.warns(SlowPathWarning, match="between 4 ranks"):
        inputs = sealed_product([Share(weight, [range(384)], range(32, 64))], *where)
    assert rel(inputs(x[:, 32:64]), x[:, 32:64].float() @ want[:, 32:64].T) < error


def test_a_table_serves_each_ranks_padded_part_of_the_vocabulary(on):
    (where, error), table = on, random_weight("trellis", (100, 128), table=True)
    x, want = torch.randn(3, 128).to(*where[::-1]), dense(table).to(where[1])
    logits = sealed_product([Share(table, [range(64, 128)], range(128))], *where)(x)
    assert rel(logits[:, :36], x.float() @ want[64:].T) < error
    assert logits[:, 36:].tolist() == [[0] * 28] * 3
    assert rel(sealed_lookup(table, 64, *where)(torch.tensor([35, 0], device=where[1])), want[[99, 64]]) < error


@pytest.mark.parametrize(("name", "ranks"), [("trellis", 2), ("nf4", 2), ("mxfp4", 4), ("trellis", 3)])
def test_the_ranks_experts_sum_to_the_whole_layer(name, ranks, on, recwarn):
    (where, error), stacks = on, [random_weight(name, shape, 4) for shape in ((256, 128), (128, 128))]
    biases, x = [torch.randn(4, 256), torch.randn(4, 128)], torch.randn(9, 128).to(where[0])
    weights, ids = torch.rand(9, 4).topk(2)
    layer = Experts.from_weights(*map(dense, stacks), up_bias=biases[0], down_bias=biases[1])
    own = [sealed_experts(layer, stacks, biases, (rank, ranks), *where) for rank in range(ranks)]
    got = sum(each(*(t.to(where[1]) for t in (x, ids.int(), weights))) for each in own)
    assert rel(got.cpu(), layer(x.float(), ids, weights)) < error
    assert len(recwarn) == (ranks == 3)


def test_one_compiled_graph_serves_every_row_count_and_can_be_captured(on):
    (where, _), device = on, on[0][1]
    table, stacks = (
        random_weight("trellis", (256, 256), table=True),
        [random_weight("trellis", (n, 256), 4) for n in (512, 256)],
    )
    fused = sealed_product([whole(random_weight("trellis", (n, 256))) for n in (128, 64, 64)], *where)
    assert fused.function.fused
    others = [sealed_product([whole(random_weight(name, (256, 256)))], *where) for name in ("exl3", "nf4", "mxfp4")]
    lookup, head = sealed_lookup(table, 0, *where), sealed_product([whole(table)], *where)
    experts = sealed_experts(Experts(*stacks), stacks, [None, None], (1, 2), *where)

    def block(tokens, ids, weights):
        x = fused(lookup(tokens))
        for layer in others:
            x = layer(x)
        return head(experts(x, ids, weights)) * 2

    def inputs(rows):
        weights, ids = torch.rand(rows, 4, device=device).topk(2)
        return torch.randint(256, (rows,), device=device), ids.int(), weights

    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for rows in 300, 3, 40:
            given = inputs(rows)
            assert rel(compiled(*given), block(*given)) < 1e-2
            if device.type == "cuda":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    captured = compiled(*given)
                torch._foreach_copy_(given, inputs(rows))
                graph.replay()
                assert rel(captured, block(*given)) < 1e-2


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_checkpoint_reads_as_its_dense_export(kind, qkit, tmp_path, recwarn):
    folder = tmp_path / "model"
    qkit("quantize", save_tiny(kind, tmp_path / "source", torch.float32), "-o", folder, "--format", "nf4")
    qkit("export", folder, "-o", tmp_path / "dense", "--dense")
    want, checkpoint = load_file(tmp_path / "dense/model.safetensors"), Checkpoint(folder, torch.float32, False)
    got = dict(checkpoint.tensors(with_experts=False))
    assert got.keys() == {key for key in want if ".experts." not in key}
    assert {key for key in got if "_proj" in key} <= {key for key in got if isinstance(got[key], Undecoded)}
    assert not recwarn
    torch.testing.assert_close({key: t.t().t().clone() for key, t in checkpoint.tensors(with_experts=True)}, want)
    assert "is decoded as it loads" in str(recwarn.pop(SlowPathWarning).message)
    for block, owner in checkpoint.experts.items():
        stacks = map(dense, checkpoint.read_experts(block)[1])
        torch.testing.assert_close([*stacks], load(folder).get_submodule(owner).dequantize())
    assert len(checkpoint.experts) == 2 * (kind == "mixtral")


def test_a_vllm_that_lacks_a_part_still_starts(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    register()
    assert "this vLLM cannot open qkit's checkpoints" in caplog.text
