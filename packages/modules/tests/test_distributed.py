"""Tensor parallelism, expert parallelism and FSDP2, against the one-process result."""

import itertools
import re
import signal
import sys

import distributed_cases as cases
import fsdp_cases
import pytest
import torch
import torch.distributed as dist
from distributed_ranks import DEVICE, RANKS, join, launch, run
from qkit_codebooks import Code, MatrixSpec
from qkit_modules import FP4Format, Int8Format, MXFP4Format, NF4Format, QkitConfig, TrellisFormat, WeightFormat
from qkit_modules.distributed import ExpertParallel, RowwiseParallel
from qkit_modules.formats.dense import DenseFormat
from tiny import rel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
two_gloo_ranks = pytest.mark.skipif((DEVICE, RANKS) != ("cpu", 2), reason="needs two gloo ranks")
LOST = "Connection (closed|reset) by peer|Broken pipe"


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """A lone rank has none to wait for, so it is this process, and kernels are compiled once."""
    if RANKS > 1:
        yield run
        return
    mesh = join(tmp_path_factory.mktemp("group"), 0, 1)
    yield lambda case, *arguments, **_: case(mesh, *arguments)
    dist.destroy_process_group()


def trellis(shape, **settings):
    return TrellisFormat(MatrixSpec(Code(8, 2, 2, "lut", 8), *shape, **settings))


@pytest.mark.parametrize("parts", [1, 2, 3, 6])
@pytest.mark.parametrize("axis", ["outputs", "inputs", "experts"])
@pytest.mark.parametrize(
    "make",
    [
        lambda shape: trellis(shape),
        lambda shape: trellis([size // 2 if size == 192 else size for size in shape]),
        lambda shape: trellis(shape, layout="plain", td_x=4, td_y=8),
        lambda shape: NF4Format(*shape, 32, nested=True),
        lambda shape: FP4Format(*shape, 32),
        lambda shape: MXFP4Format(*shape),
        lambda shape: DenseFormat(*shape),
    ],
    ids=["trellis", "odd tiles", "plain trellis", "nested nf4", "fp4", "mxfp4", "dense"],
)
def test_the_parts_of_a_format_make_up_the_whole(make, axis, parts):
    shape = {"outputs": (192, 45), "inputs": (45, 192), "experts": (32, 45)}[axis]  # the other side is ragged
    form = make(shape).split(axis, 6).whole
    split, weight = form.split(axis, parts), torch.randn((6, *form.shape) if axis == "experts" else form.shape)
    assert split.whole == form
    packed = form.quantize_stack(weight, [None] * 6) if axis == "experts" else form.quantize(weight, None)
    assert rel(form.dequantize(packed.tensors), weight) < 0.4
    stored, pieces = split.part.stored_stack(6 // parts) if axis == "experts" else split.part.stored(), []
    for i in range(parts):
        tensors = dict(split.prepared(packed.tensors))
        for key, (dim, view) in split.cuts.items():
            tensors[key] = tensors[key].view(view or tensors[key].shape).chunk(parts, dim)[i].reshape(stored[key].shape)
        pieces.append(split.part.dequantize(tensors))
    assert rel(torch.cat(pieces, int(axis == "inputs")), form.dequantize(packed.tensors)) < 1e-6


@pytest.mark.parametrize("axis", ["outputs", "inputs"])
def test_a_default_layer_can_be_cut_after_it_was_quantized(axis, device):
    shape, dim = ((1024, 100), 0) if axis == "outputs" else ((100, 1024), 1)
    form = QkitConfig(bits=3).recipe("fast").format_for("any", shape)
    tensors = form.quantize(torch.randn(shape, device=device), None).tensors
    x = torch.randn(3, shape[1], device=device, dtype=torch.float16)
    for parts in 2, 4, 8:
        split = form.split(axis, parts)
        assert split.whole == form
        stored, pieces = split.part.stored(), [dict(split.prepared(tensors)) for _ in range(parts)]
        for (i, own), (key, (cut, view)) in itertools.product(enumerate(pieces), split.cuts.items()):
            own[key] = own[key].view(view or own[key].shape).chunk(parts, cut)[i].reshape(stored[key].shape)
        assert torch.equal(torch.cat([split.part.dequantize(own) for own in pieces], dim), form.dequantize(tensors))
        inputs = x.chunk(parts, 1) if dim else [x] * parts
        outputs = [split.part.matmul(each, own, None).float() for each, own in zip(inputs, pieces, strict=True)]
        assert rel(sum(outputs) if dim else torch.cat(outputs, 1), form.matmul(x, tensors, None)) < 1.5e-3


def test_a_cut_inside_a_block_asks_for_smaller_blocks_or_for_shards():
    form = TrellisFormat.plan((256, 384), 4, "fast", "bytesum")
    assert form.split("outputs", 4).whole.spec.blocks == (64, 128)
    assert form.split("inputs", 2).whole.spec.blocks == (128, 64)
    assert form.split("inputs", 8).whole == TrellisFormat.plan((256, 384), 4, "fast").split("inputs", 8).whole


@pytest.mark.parametrize(
    ("form", "axis", "parts", "message"),
    [
        (
            trellis((48, 64)),
            "outputs",
            2,
            "out_features must be a multiple of 32 to be split in 2 between blocks of 16",
        ),
        (NF4Format(64, 192), "inputs", 2, "in_features must be a multiple of 128 .* got 192"),
        (NF4Format(6, 40), "outputs", 2, r"whole blocks of 64 weights, got \[3, 40\]"),
        (NF4Format(6, 40), "experts", 2, r"whole blocks of 64 weights, got \[6, 40\]"),
        (MXFP4Format(64, 96), "inputs", 2, "in_features must be a multiple of 64"),
        (Int8Format(7, 8), "outputs", 2, "out_features must be a multiple of 2 to be split in 2, got 7"),
        (Int8Format(8, 8), "experts", 2, "Int8Format cannot hold experts"),
        (Int8Format(8, 8), "rows", 2, "axis must be one of outputs, inputs, experts, got 'rows'"),
        (Int8Format(8, 8), "inputs", 0, "parts must be a positive integer, got 0"),
    ],
)
def test_a_format_says_why_it_cannot_split(form, axis, parts, message):
    with pytest.raises(ValueError, match=message):
        form.split(axis, parts)


def test_a_new_format_need_not_split():
    with pytest.raises(ValueError, match="cannot be split: quantize this layer in another format"):
        WeightFormat.split(DenseFormat(2, 2), "inputs", 2)


@pytest.mark.parametrize("form", ["trellis", "nf4", "mxfp4", "int8"])
def test_column_and_row_layers(on_ranks, form):
    on_ranks(cases.column_and_row, form)


def test_exl3_layers_split_between_their_blocks(on_ranks):
    on_ranks(cases.exl3_layers)


def test_qtips_sharded_layers_give_qtips_results(on_ranks):
    on_ranks(cases.qtip_layers)


def test_styles_mix_with_dense_layers_and_other_layouts(on_ranks):
    on_ranks(cases.mixed_with_dense_layers_on_a_split_sequence)


def test_split_layers_compile_whole(on_ranks):
    on_ranks(cases.compiled)


@pytest.mark.parametrize("kind", cases.MODELS if DEVICE == "cpu" else ["llama", "qwen3_moe"])
def test_a_whole_model(on_ranks, kind):
    on_ranks(cases.whole_model, kind)


def test_a_split_checkpoint_loads_on_any_number_of_ranks(on_ranks, tmp_path):
    on_ranks(cases.split_checkpoint, tmp_path, True)
    for ranks in {RANKS, 1}:
        on_ranks(cases.split_checkpoint, tmp_path, False, ranks=ranks)


@two_gloo_ranks
def test_what_cannot_be_split_is_named_and_left_unchanged():
    run(cases.refusals)


@pytest.mark.parametrize("form", [None, "trellis", "mxfp4", "nf4", "fp4"])
def test_expert_parallelism(on_ranks, form):
    on_ranks(cases.experts, form)


def test_fsdp_trains_lora_as_one_process_does(on_ranks, tmp_path):
    on_ranks(fsdp_cases.lora_steps, tmp_path)


def test_fsdps_mixed_precision_leaves_packed_weights_alone(on_ranks):
    on_ranks(fsdp_cases.mixed_precision)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_fsdp_with_a_packed_table_that_is_the_head_too(on_ranks, dtype):
    on_ranks(fsdp_cases.tied_table, dtype)


@pytest.mark.parametrize("split", [False, True], ids=["gathered", "expert-parallel"])
def test_fsdp_with_experts(on_ranks, split):
    on_ranks(fsdp_cases.lora_beside_experts, split)


def test_fsdp_on_lone_layers(on_ranks):
    on_ranks(fsdp_cases.lone_layers)


def test_training_resumes_after_a_rank_is_killed(on_ranks, tmp_path):
    codes, errors = launch(fsdp_cases.doomed_run, tmp_path)
    assert codes[-1] == -signal.SIGKILL, errors[-1]
    for code, error in zip(codes[:-1], errors, strict=False):
        assert code not in (0, None)
        assert DEVICE != "cpu" or re.search(LOST, error), error
    on_ranks(fsdp_cases.resumed_run, tmp_path)


@two_gloo_ranks
@pytest.mark.parametrize("silent", [False, True], ids=["killed", "silent"])
@pytest.mark.parametrize("style", [RowwiseParallel, ExpertParallel])
def test_a_lost_rank_gives_the_other_an_error(style, silent, tmp_path):
    codes, errors = launch(cases.lost_rank, style, silent, tmp_path)
    assert codes == [1, -signal.SIGKILL], errors
    assert re.search("Timed out waiting 1000ms" if silent else LOST, errors[0]), errors[0]
