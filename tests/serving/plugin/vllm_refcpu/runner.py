"""Batch bookkeeping and sampling for vLLM's Triton-free CPU model runner.

`requests[i]` is the slot in the per-request tables of the batch's i-th request, whose tokens in the
flattened batch are `starts[i]:starts[i + 1]`.
"""

import torch


def spans(requests, starts):
    """(position in the batch, slot, first token, end) for each request."""
    bounds = starts.tolist()
    return [(index, slot, bounds[index], bounds[index + 1]) for index, slot in enumerate(requests.tolist())]


def gather_block_table_cpu(table, out, requests, block_counts, padded_count):
    for index, slot in enumerate(requests.tolist()):
        count = int(block_counts[slot])
        out[index, :count] = table[slot, :count]
    out[len(requests) : padded_count] = 0


def compute_slot_mapping_cpu(table, out, requests, starts, positions, block_size, enabled, padding):
    out.fill_(padding)
    for _, slot, first, end in spans(requests, starts):
        if enabled and slot >= 0:
            own = positions[first:end]
            out[first:end] = table[slot, own // block_size].long() * block_size + own % block_size


def prepare_prefill_inputs_cpu(input_ids, next_tokens, requests, starts, tokens, prompt_lengths, computed):
    for _, slot, first, end in spans(requests, starts):
        done, total = int(computed[slot]), int(prompt_lengths[slot])
        if done < total:
            reached = done + end - first
            input_ids[first:end] = tokens[slot, done:reached]
            for ahead in range(len(next_tokens)):
                next_tokens[ahead, slot] = tokens[slot, reached + ahead] if reached + ahead < total else 0


def get_prompt_logprobs_token_ids_cpu(token_count, starts, requests, computed, tokens):
    out = torch.zeros(token_count, dtype=torch.int64)
    for _, slot, first, end in spans(requests, starts):
        following = tokens[slot, int(computed[slot]) + 1 :][: end - first]
        out[first : first + len(following)] = following
    return out


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for index, slot, first, end in spans(requests, starts):
        done = int(computed[slot])
        lengths[index] = done + end - first
        positions[first:end] = torch.arange(done, done + end - first)


def prepare_mrope_positions_cpu(positions, of_prompts, shifts, requests, starts, prompt_lengths, computed):
    """One row an axis. A prompt's are given, and later tokens count on from where it ended."""
    axes = len(positions)
    for _, slot, first, end in spans(requests, starts):
        own = torch.arange(end - first) + int(computed[slot])
        in_prompt = computed[slot] < prompt_lengths[slot]
        positions[:, first:end] = of_prompts[axes * slot :][:axes, own] if in_prompt else own + shifts[slot]


def combine_sampled_and_draft_tokens_cpu(
    input_ids, requests, last_tokens, starts, lengths, prompt_lengths, drafts, logit_starts, logits, new
):
    assert logits == len(requests) and new == 1, "no speculative decoding"
    for index, slot, _, end in spans(requests, starts):
        if lengths[index] > prompt_lengths[slot]:
            input_ids[end - 1] = int(last_tokens[slot])
    return starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(
    requests, computed, last_tokens, token_counts, sampled, sampled_counts, rejected, starts, tokens, lengths
):
    for index, slot in enumerate(requests.tolist()):
        if slot < 0:
            continue
        for token in sampled[index, : int(sampled_counts[index])].tolist():
            last_tokens[slot] = token
            tokens[slot, int(lengths[slot])] = token
            lengths[slot] += 1
            if token_counts is not None:
                token_counts[slot, token] += 1
        processed = 0 if starts is None else int(starts[index + 1] - starts[index])
        computed[slot] += processed - int(rejected[index])


def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, apply_temperature, *_):
    out = logits.argmax(-1)
    for index, slot in enumerate(requests.tolist()):
        if (temperature := float(temperatures[slot])) > 0:
            seed = hash((int(seeds[slot]), int(positions[index]))) % 2**63
            chances = (logits[index].float() / (temperature if apply_temperature else 1)).softmax(-1)
            out[index] = torch.multinomial(chances, 1, generator=torch.Generator().manual_seed(seed))
    return out


def install():
    from vllm import _cpu_ops
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    def truncate(logits, top_k, top_p):
        return logits.copy_(apply_top_k_top_p_pytorch(logits.clone(), top_k, top_p))

    for name, function in globals().items():
        if name.endswith("_cpu"):
            assert hasattr(_cpu_ops, name), name
            setattr(_cpu_ops, name, function)
    _cpu_ops.cpu_topk_topp_sampling = truncate
    _cpu_ops.cpu_topk_sampling = lambda logits, top_k: truncate(logits, top_k, None)
    _cpu_ops.cpu_topp_sampling = lambda logits, top_p: truncate(logits, None, top_p)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
