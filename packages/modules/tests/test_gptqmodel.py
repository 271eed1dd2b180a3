"""What `--format exl3` writes, in GPTQModel's decoder as a black box. `nox -s gptqmodel` installs that."""

import pytest
import torch
from qkit_modules import load
from safetensors.torch import load_file, save_file
from tiny import rel, save_tiny

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(
    ("kind", "bits", "changes"),
    [("qwen2", 2.5, {"intermediate_size": 200}), ("mixtral", 4, {"intermediate_size": 128, "num_local_experts": 2})],
)
def test_its_decoder_gives_the_model_that_we_do(kind, bits, changes, qkit, tmp_path):
    from gptqmodel.nn_modules.exllamav3_torch import ExllamaV3TorchLinear

    source = save_tiny(kind, tmp_path / "source", torch.float32, num_hidden_layers=1, hidden_size=128, **changes)
    qkit(
        "quantize", source, "-o", out := tmp_path / "out", "--format=exl3", "--bits", bits, "--calibration-tokens", 256
    )
    stored, dense = load_file(out / "model.safetensors"), load_file(source / "model.safetensors")
    layers = [key.removesuffix("trellis") for key in stored if key.endswith("trellis")]
    assert len(layers) >= 8
    for at in layers:
        own, (rows, columns) = (
            {k.removeprefix(at): t for k, t in stored.items() if k.startswith(at)},
            dense[f"{at}weight"].shape,
        )
        sizes = {"in_features": len(own["suh"]), "out_features": len(own["svh"])}
        weight = ExllamaV3TorchLinear.from_tensors(name=at, tensors=own, **sizes).get_weight_tensor(torch.float32)
        weight = weight.T[:rows, :columns].contiguous()
        assert rel(weight, dense[f"{at}weight"]) < 0.7
        dense |= {f"{at}weight": weight} | ({f"{at}bias": own["bias"][:rows].float()} if "bias" in own else {})
    save_file(dense, source / "model.safetensors", {"format": "pt"})
    tokens = torch.arange(24)[None]
    assert rel(load(out)(tokens).logits, load(source)(tokens).logits) < 2e-3  # it does not round its values to float16
