"""The GPU baseline: the techniques of a well-built engine, in plain torch and Triton.

Weights are random, in bfloat16. QKV and gate+up are one cuBLAS product each; norms, rotary
positions and the activation are fused. Prefill uses torch's fused attention. Decoding reads only
the live keys of a static cache, in which a prompt's samples share its keys, and each step is one
replay of a CUDA graph. Each token is drawn at temperature 0.8, with its raw log-probability.

It is not vLLM. It has no scheduler, paging or text, and the host reads the tokens only at the end,
all of which flatter it. Its top-p sorts the vocabulary, which the best samplers avoid, so Lockstep
is compared with its rate without top-p. It does not keep the same bits across batches, and it does
not split long contexts over the multiprocessors.
"""
