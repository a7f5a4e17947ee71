"""The distributions that transformers' logits processors make of PEFT's logits."""

import torch
import transformers


@torch.no_grad()
def their_processed_logprobs(reference, answer, params, allowed=None):
    """[tokens of the answer, vocabulary]. `allowed` are the ids that a grammar leaves."""
    processors = [transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))]
    if params.logit_bias:
        processors.insert(0, transformers.SequenceBiasLogitsProcessor({(i,): b for i, b in params.logit_bias.items()}))
    if allowed:
        processors.append(transformers.PrefixConstrainedLogitsProcessor(lambda row, ids: allowed, 1))
    if params.temperature:
        processors.append(transformers.TemperatureLogitsWarper(float(params.temperature)))
        processors += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k else []
        processors += [transformers.TopPLogitsWarper(params.top_p), transformers.MinPLogitsWarper(params.min_p)]
    ids = torch.tensor([answer.prompt_token_ids + answer.token_ids])
    logits, process = reference(ids).logits.float(), transformers.LogitsProcessorList(processors)
    ends = range(len(answer.prompt_token_ids), ids.shape[1])
    return torch.cat([process(ids[:, :end], logits[:, end - 1].clone()) for end in ends]).log_softmax(1)
