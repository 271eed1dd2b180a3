"""A plugin for tests: the few compiled CPU operations that vLLM's wheel lacks. Run as a script, it generates."""

import json
import sys

import torch
import torch.nn.functional as F


def write_cache(keys, values, key_cache, value_cache, slots, *_):
    used, size = slots >= 0, key_cache.shape[2]
    for new, cache in (keys, key_cache), (values, value_cache):
        cache[slots[used] // size, :, slots[used] % size] = new[: len(used)][used]


def attend(
    queries, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, table, cap, _, sinks, *__
):
    assert (causal, alibi, cap or 0) == (True, None, 0)
    for first, stop, length, blocks in zip(starts.tolist(), starts[1:].tolist(), lengths.tolist(), table, strict=False):
        blocks = blocks[: -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        keys, values = (each.repeat_interleave(queries.shape[1] // len(each), 0) for each in (keys, values))
        back = torch.arange(length - (stop - first), length)[:, None] - torch.arange(length)
        scores = queries[first:stop].transpose(0, 1) @ keys.mT * scale
        scores = F.pad(scores.masked_fill((back < 0) | ((back >= window) & (window > 0)), -torch.inf), (0, 1))
        scores[..., -1] = -torch.inf if sinks is None else sinks[:, None]
        out[first:stop] = (scores.softmax(-1)[..., :-1] @ values).transpose(0, 1)


def register():
    ops = torch.ops._C
    ops.init_cpu_memory_env, ops.cpu_attn_has_isa = lambda nodes: None, lambda name: False
    ops.cpu_topk_topp_exact = lambda logits, *_: logits  # only its warm-up samples
    ops.get_scheduler_metadata = lambda *_: torch.empty(0)
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = write_cache, attend


def packed_widths(model):
    """For each layer that runs packed, by its name, how many outputs this rank computes."""
    return {name: module.width for name, module in model.named_modules() if type(module).__name__ == "Sealed"}


if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    settings, prompts = json.loads(sys.argv[1]), json.loads(sys.argv[2])
    engine = LLM(**settings)
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, detokenize=False)
    answers = [each.outputs[0] for each in engine.generate([{"prompt_token_ids": each} for each in prompts], greedy)]
    found = {"tokens": [each.token_ids for each in answers], "logprobs": [each.cumulative_logprob for each in answers]}
    print("\nRESULT", json.dumps(found | {"packed": engine.apply_model(packed_widths)}))
