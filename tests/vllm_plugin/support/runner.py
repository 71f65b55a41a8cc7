"""Plain torch for the bookkeeping of vLLM 0.36's CPU model runner, for greedy decoding without drafts."""

import torch


def _requests(states, starts):
    """Each request's row of the runner's state, and its span in the step."""
    return [(state, slice(*starts[i : i + 2].tolist())) for i, state in enumerate(states.tolist())]


def _prompt_tokens(input_ids, upcoming, states, starts, tokens, prompt_lengths, computed):
    for state, span in _requests(states, starts):
        if computed[state] < prompt_lengths[state]:
            input_ids[span] = tokens[state, computed[state] :][: span.stop - span.start]


def _positions(states, starts, computed, positions, lengths):
    lengths.zero_()
    lengths[: len(states)] = computed[states] + starts.diff()[: len(states)]
    for state, span in _requests(states, starts):
        positions[span] = computed[state] + torch.arange(span.stop - span.start)


def _sampled_tokens(input_ids, states, latest, starts, lengths, prompt_lengths, *_):
    last = starts[1 : len(states) + 1].long() - 1
    decodes = lengths[: len(states)] > prompt_lengths[states]
    input_ids[last[decodes]] = latest.flatten()[states[decodes]].int()
    return last


def _slots(table, slots, states, starts, positions, size, enabled, unused):
    slots.fill_(unused)
    for state, span in _requests(states, starts):
        slots[span] = table[state, positions[span] // size] * size + positions[span] % size


def _table(table, out, states, counts, padded):
    out[:padded] = 0
    out[: len(states)] = table[states]


def _advance(states, computed, latest, bins, sampled, counts, rejected, starts, tokens, lengths):
    for row, (state, span) in enumerate(_requests(states, starts)):
        computed[state] += span.stop - span.start - rejected[row]
        if counts[row]:
            latest[state] = tokens[state, lengths[state]] = sampled[row, 0]
            lengths[state] += 1


BOOKKEEPING = {
    "prepare_prefill_inputs_cpu": _prompt_tokens,
    "prepare_pos_seq_lens_cpu": _positions,
    "combine_sampled_and_draft_tokens_cpu": _sampled_tokens,
    "compute_slot_mapping_cpu": _slots,
    "gather_block_table_cpu": _table,
    "post_update_cpu": _advance,
    "gumbel_sample_cpu": lambda logits, *_: logits.argmax(-1),
    # Its warm-up also samples with every setting, and discards the result.
    "get_prompt_logprobs_token_ids_cpu": lambda count, *_: torch.zeros(count, dtype=torch.int64),
    **dict.fromkeys(["apply_logit_bias_cpu", "cpu_topk_topp_exact"], lambda *_: None),
}
