"""Decoding with DeepSeek's latent attention. vLLM's own prefill is plain torch already."""


def mla_decode_kvcache_cpu(out, query, cache, scale, block_table, lengths):
    """A cached row is the key of every head, and its start is their value."""
    for index, length in enumerate(lengths.tolist()):
        rows = cache[block_table[index].long()].flatten(0, -2)[:length].float()
        out[index] = (query[index].float() @ rows.T * scale).softmax(-1) @ rows[:, : out.size(-1)]


def install():
    from vllm import _cpu_ops

    _cpu_ops.mla_decode_kvcache_cpu = mla_decode_kvcache_cpu
