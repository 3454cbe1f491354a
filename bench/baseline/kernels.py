"""The baseline's Triton kernels."""

# Triton's decorator has no types.
# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def add_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Adds a row of x to the residual, and replaces it with the sum's RMS norm."""
    column = tl.arange(0, N)
    live = column < WIDTH
    at = tl.program_id(0) * WIDTH + column
    total = tl.load(x + at, live, 0).to(tl.float32) + tl.load(residual + at, live, 0)
    tl.store(residual + at, total, live)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + EPS)
    tl.store(x + at, total * scale * tl.load(weight + column, live, 0), live)


@triton.jit
def swiglu_kernel(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, N: tl.constexpr) -> None:
    row = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0) * N + tl.arange(0, N)
    live = column < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + column, live).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + column, live)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, live)


@triton.jit
def rotary_kernel(
    qkv: tl.tensor,
    norms: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EPS: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Normalises and rotates N heads of a token in place, and caches its keys and values."""
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(1)
    head = tl.program_id(0) * N + tl.arange(0, N)[:, None]
    column = tl.arange(0, HALF)[None, :]
    live, turns = head < HEADS + 2 * KV_HEADS, head < HEADS + KV_HEADS
    at = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + column
    low, high = tl.load(at, live, 0).to(tl.float32), tl.load(at + HALF, live, 0).to(tl.float32)
    x, y = low, high
    if norms is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / DIM + EPS)
        weight = norms + tl.where(head < HEADS, 0, DIM) + column
        x, y = x * scale * tl.load(weight), y * scale * tl.load(weight + HALF)
    position = tl.load(positions + token)
    angle = angles + position * DIM + column
    cos, sin = tl.load(angle), tl.load(angle + HALF)
    low, high = tl.where(turns, x * cos - y * sin, low), tl.where(turns, y * cos + x * sin, high)
    tl.store(at, low, turns)
    tl.store(at + HALF, high, turns)
    plane = tl.load(slots + token) * 2 * KV_HEADS + head - HEADS
    entry = cache + (plane * capacity + position) * DIM + column
    tl.store(entry, low, live & (head >= HEADS))
    tl.store(entry + HALF, high, live & (head >= HEADS))


@triton.jit
def decode_attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    capacity: tl.tensor,
    prompt_tokens: tl.tensor,
    samples: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Online softmax for all the queries of one stream that share one KV head."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    stream, kv_head = tl.program_id(0), tl.program_id(1)
    member, column = tl.arange(0, 16)[:, None], tl.arange(0, DIM)[None, :]
    at = (kv_head * GROUP + member) * DIM + column
    queries = tl.load(qkv + stream * (HEADS + 2 * KV_HEADS) * DIM + at, member < GROUP, 0)
    length = tl.load(positions + stream) + 1
    peak = tl.full([16, 1], float("-inf"), tl.float32)
    mass, total = tl.zeros([16, 1], tl.float32), tl.zeros([16, DIM], tl.float32)
    for start in range(0, length, N):
        position = start + tl.arange(0, N)
        live = position < length
        slot = tl.where(position < prompt_tokens, stream - stream % samples, stream)
        entry = cache + ((slot * 2 * KV_HEADS + kv_head) * capacity + position)[:, None] * DIM
        keys = tl.load(entry + column, live[:, None], 0)
        values = tl.load(entry + KV_HEADS * capacity * DIM + column, live[:, None], 0)
        scores = tl.where(live[None, :], tl.dot(queries, keys.T) * DIM**-0.5, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1, keep_dims=True)
        total = total * decay + tl.dot(weights.to(values.dtype), values)
        peak = new_peak
    tl.store(out + stream * HEADS * DIM + at, total / mass, member < GROUP)


@triton.jit
def race_kernel(
    logits: tl.tensor,
    floors: tl.tensor,
    seed: tl.tensor,
    parts: tl.tensor,
    VOCAB: tl.constexpr,
    T: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Of N logits: the best score under Gumbel noise, its token, and their log-sum-exp."""
    row, first = tl.program_id(1), tl.program_id(0) * N
    token = first + tl.arange(0, N)
    x = tl.load(logits + row * VOCAB + token, token < VOCAB, float("-inf")).to(tl.float32)
    uniform = tl.maximum(tl.rand(tl.load(seed), row * VOCAB + token), 1e-12)
    scores = x / T - tl.log(-tl.log(uniform))
    if floors is not None:
        scores = tl.where(x >= tl.load(floors + row), scores, float("-inf"))
    best, index = tl.max(scores, 0, return_indices=True)
    peak = tl.max(x)
    part = parts + 3 * (row * tl.num_programs(0) + tl.program_id(0))
    tl.store(part, best)
    tl.store(part + 1, (first + index).to(tl.float32))
    tl.store(part + 2, peak + tl.log(tl.sum(tl.exp(x - peak))))


@triton.jit
def winner_kernel(
    logits: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    VOCAB: tl.constexpr,
    N: tl.constexpr,
) -> None:
    row, index = tl.program_id(0), tl.arange(0, N)
    first = parts + 3 * row * count
    scores = tl.load(first + 3 * index, index < count, float("-inf"))
    sums = tl.load(first + 3 * index + 2, index < count, float("-inf"))
    token = tl.load(first + 3 * tl.argmax(scores, 0) + 1).to(tl.int32)
    normaliser = tl.max(sums) + tl.log(tl.sum(tl.exp(sums - tl.max(sums))))
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + row * VOCAB + token) - normaliser)
