"""Models of real shapes with random weights, which run as fast as trained ones."""

import torch
from qkit_modules import Experts, Gate, QkitConfig, TrellisFormat, TrellisLinear, quantize_model
from transformers import AutoModelForCausalLM, GptOssConfig, LlamaConfig

LLAMA, GPT_OSS = "Llama-2-7B", "gpt-oss-20b"
TINY = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "vocab_size": 512}


def dense(name, device, tiny=False, blocks=None):
    """In bfloat16, or on a CPU in float32."""
    if name == LLAMA:
        config = LlamaConfig(max_position_embeddings=4096, num_hidden_layers=blocks or 32, **(TINY if tiny else {}))
    else:
        sizes = TINY | {"num_key_value_heads": 1, "num_local_experts": 8} if tiny else {"num_local_experts": 32}
        config = GptOssConfig(num_hidden_layers=blocks or 24, **sizes)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32 if str(device) == "cpu" else torch.bfloat16
        )
    model.generation_config.eos_token_id = None
    return model.eval()


def _random_trellis(shape, bits, device):
    """Any bits are a valid matrix, which saves the search. Its weights have the spread of the dense model's."""
    form = TrellisFormat.plan(shape, bits, "best")
    shapes = {key: tensor.shape for key, tensor in form.stored().items()}
    tensors = {
        "weight": torch.randint(-(2**15), 2**15, shapes["weight"], dtype=torch.int16, device=device),
        "SU": torch.randn(shapes["SU"], device=device).sign(),
        "SV": torch.randn(shapes["SV"], device=device).sign() / 50,
        "tlut": torch.randn(shapes["tlut"], device=device).half(),
    }
    return TrellisLinear(form, tensors)


def _with_our_dense_experts(model):
    for block in model.model.layers:
        own = block.mlp.experts
        stacks = own.gate_up_proj.mT.contiguous(), own.down_proj.mT.contiguous()
        biases = {"up_bias": own.gate_up_proj_bias, "down_bias": own.down_proj_bias}
        block.mlp.experts = Experts.from_weights(*stacks, activation=Gate("gpt-oss"), **biases)
    return model.eval()


def in_format(model, format):
    """Packs every block's linear layers; or only the experts if it has any, as in gpt-oss's own checkpoint."""
    if format == "bf16":
        return model
    if format == "bf16 in our experts":
        return _with_our_dense_experts(model)
    if not format.startswith("trellis"):
        include = ["*experts*"] if hasattr(model.config, "num_local_experts") else []
        return quantize_model(model, QkitConfig(format, include=include))
    for name in [name for name, layer in model.model.named_modules() if isinstance(layer, torch.nn.Linear)]:
        shape = tuple(model.model.get_submodule(name).weight.shape)
        model.model.set_submodule(name, _random_trellis(shape, int(format.split()[1]), model.device))
    return model.eval()
