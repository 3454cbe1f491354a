#include "self_check.h"

#include <lockstep/plugin/recorder.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "runtime/sizes.h"

namespace lockstep::gpu {
namespace {

constexpr int kTokens = 270;  // More than one span of keys.
constexpr int kWidth = 64;    // Of the hidden state, of a head, and of the vocabulary.
constexpr int kSamples = 9;
constexpr int kHybridTokens = 36;  // More than a window, a block of keys and a segment.

// The layer on one platform, with the same weights on all.
class SmallLayer {
 public:
  // A hybrid one has a delta net, and wide heads with all that attention may have.
  SmallLayer(Platform& platform, bool is_hybrid)
      : platform_(platform),
        is_hybrid_(is_hybrid),
        next_{platform.reserve(MemoryTag::kScratch, kBytes)} {}
  SmallLayer(const SmallLayer&) = delete;
  SmallLayer& operator=(const SmallLayer&) = delete;
  ~SmallLayer() {
    body_.reset();
    head_.reset();
    platform_.release(next_.buffer);
  }

  // Of the tokens from that position on. An earlier call must have taken those before it.
  std::vector<float> compute_logits(int position, int count) {
    if (!body_) compile();
    std::vector<TokenId> tokens(count);
    std::iota(tokens.begin(), tokens.end(), position);
    std::vector<int32_t> blocks(ceil_div(kTokens, kBlockTokens));
    std::iota(blocks.rbegin(), blocks.rend(), 0);
    const Chunk chunk{.rows = count, .position = position, .state = 0};
    body_->launch({.tokens = tokens, .chunks = {&chunk, 1}, .block_table = blocks});
    return download<float>(logits_, size_t{kWidth} * count);
  }

  std::vector<SampleResult> sample(std::span<const float> logits, std::span<const SampleRow> rows) {
    platform_.upload(logits_, std::as_bytes(logits));
    head_->launch({.samples = rows});
    return download<SampleResult>(samples_, rows.size());
  }

 private:
  static constexpr size_t kBytes = 1 << 20;

  Location take(size_t bytes) { return std::exchange(next_, next_ + round_up(bytes, kAlignment)); }

  template <typename T>
  std::vector<T> download(Location start, size_t count) {
    std::vector<T> items(count);
    platform_.download(std::as_writable_bytes(std::span(items)), start);
    return items;
  }

  Weight weight(const Shape& shape, float spread) {
    std::vector<float> values(shape.numel());
    for (float& x : values) x = spread * static_cast<float>(2 * uniform_after(++drawn_, 0) - 1);
    const Weight made{take(platform_.weight_bytes(Dtype::kBF16, shape)), Dtype::kBF16, shape};
    platform_.write_weight(made, Box::whole(shape),
                           TensorView::contiguous(values.data(), Dtype::kF32, shape));
    return made;
  }

  Value norm(Recorder& r, Value x) {
    return r.record(op::RmsNorm{weight({kWidth}, 2), 1e-6F}, {x});
  }

  Value linear(Recorder& r, Value x, int64_t outputs = kWidth) {
    return r.linear(x, {weight({outputs, r.type(x).width}, 0.2F)});
  }

  Value attend(Recorder& r, Value x) {
    const int dim = is_hybrid_ ? 4 * kWidth : kWidth;
    const KvShape shape{Dtype::kBF16, 1, dim};
    const size_t block_bytes = platform_.kv_block_bytes(shape);
    const KvCache cache{shape, take(block_bytes * ceil_div(kTokens, kBlockTokens)), block_bytes,
                        is_hybrid_ ? 20 : 0};
    op::RotaryAngles angles{{1}};
    while (angles.frequencies.size() < kWidth / 2)
      angles.frequencies.push_back(0.75F * angles.frequencies.back());
    const Value queries = r.record(op::RotaryKvWrite{cache},
                                   {linear(r, x, is_hybrid_ ? dim : 2 * dim), linear(r, x, dim),
                                    linear(r, x, dim), r.record(angles)});
    op::PagedAttention attention{cache, 0, 2, 0.25F};
    if (is_hybrid_) {
      attention.soft_cap = 3;
      attention.sinks = weight({1}, 2);
    }
    return linear(r, r.record(attention, {queries}));
  }

  Value apply_delta_net(Recorder& r, Value x) {
    constexpr int kDim = 16;
    op::CausalConvolution convolution{{weight({3 * kDim, 4}, 1)}};
    convolution.state = {take(sizeof(float) * convolution.state_floats())};
    op::DeltaRule rule{1, 1, kDim, kDim, weight({1}, 1), weight({1}, 1)};
    rule.state = {take(sizeof(float) * rule.state_floats())};
    const Value qkv = r.record(convolution, {linear(r, x, 3 * kDim)});
    const Value head = r.record(rule, {qkv, linear(r, x, 1), linear(r, x, 1)});
    const op::GatedHeadNorm gated{{weight({kDim}, 1), 1e-6F}};
    return linear(r, r.record(gated, {linear(r, x, kDim), head}));
  }

  void compile() {
    platform_.commit(next_, kBytes);
    logits_ = take(sizeof(float) * kTokens * kWidth);
    samples_ = take(sizeof(SampleResult) * kSamples);

    Recorder r(Dtype::kBF16, kTokens, 0, 1);
    Value x = r.record(op::Embed{weight({kTokens, kWidth}, 1)});
    x = r.record(op::Add{}, {x, attend(r, norm(r, x))});
    if (is_hybrid_) x = r.record(op::Add{}, {x, apply_delta_net(r, norm(r, x))});
    x = norm(r, x);
    x = r.record(op::GatedSilu{}, {linear(r, x), linear(r, x)});
    r.record(op::StoreRows{logits_}, {linear(r, x)});
    body_ = platform_.compile(std::move(r).finish(), {});

    Recorder head(Dtype::kBF16, kSamples, 0, 1);
    head.record(op::Sample{samples_, take(0)}, {head.record(op::GatherRows{logits_, kWidth})});
    head_ = platform_.compile(std::move(head).finish(), {});
  }

  Platform& platform_;
  bool is_hybrid_;
  Location next_;
  uint64_t drawn_ = 0;
  Location logits_;
  Location samples_;
  std::unique_ptr<Executable> body_;
  std::unique_ptr<Executable> head_;
};

bool are_close(std::span<const float> found, std::span<const float> wanted) {
  const float limit = 0.03F * std::ranges::max(wanted);
  return std::ranges::equal(found, wanted,
                            [=](float a, float b) { return std::abs(a - b) <= limit; });
}

bool draw_alike(const SampleResult& a, const SampleResult& b) {
  return a.token == b.token && a.rank == b.rank && std::abs(a.logprob - b.logprob) < 1e-4F;
}

template <typename T>
bool ends_with_bits(const std::vector<T>& all, const std::vector<T>& end) {
  return std::ranges::equal(std::as_bytes(std::span(all).last(end.size())),
                            std::as_bytes(std::span(end)));
}

// Greedy, and drawn with and without each cut.
std::vector<SampleRow> varied_samples() {
  std::vector<SampleRow> rows(kSamples);
  for (int i = 0; i < kSamples; ++i) {
    rows[i] = {.source_row = i,
               .temperature = i == 0 ? 0 : 0.8F,
               .top_p = i % 2 == 0 ? 0.9F : 1,
               .top_k = i % 3 == 2 ? 20 : 0,
               .uniform = uniform_after(i, 0),
               .wants_logprobs = true};
  }
  return rows;
}

std::optional<std::string> check_plain_layer(Platform& platform, Platform& built_in) {
  SmallLayer reference(built_in, /*is_hybrid=*/false);
  SmallLayer layer(platform, /*is_hybrid=*/false);
  const std::vector<float> logits = layer.compute_logits(0, kTokens);
  if (!are_close(logits, reference.compute_logits(0, kTokens)))
    return "its results are far from the CPU's";

  // From the same logits, so that no rounding before them moves a border.
  const std::vector<SampleRow> rows = varied_samples();
  const std::vector<SampleResult> samples = layer.sample(logits, rows);
  if (!std::ranges::equal(samples, reference.sample(logits, rows), draw_alike))
    return "it draws other tokens than the CPU";

  if (!ends_with_bits(logits, layer.compute_logits(kTokens - 1, 1)) ||
      !ends_with_bits(samples, layer.sample(logits, std::span(rows).last(1)))) {
    return "a token has other bits alone than in a batch";
  }
  return std::nullopt;
}

std::optional<std::string> check_hybrid_layer(Platform& platform, Platform& built_in) {
  SmallLayer layer(platform, /*is_hybrid=*/true);
  const std::vector<float> logits = layer.compute_logits(0, kHybridTokens);
  if (!are_close(logits, SmallLayer(built_in, /*is_hybrid=*/true).compute_logits(0, kHybridTokens)))
    return "its results with a window and a delta net are far from the CPU's";
  layer.compute_logits(0, kHybridTokens - 1);
  if (!ends_with_bits(logits, layer.compute_logits(kHybridTokens - 1, 1)))
    return "with a window and a delta net, a token has other bits alone than in a batch";
  return std::nullopt;
}

}  // namespace

std::optional<std::string> find_fault(Platform& platform) {
  const std::unique_ptr<Platform> built_in = make_cpu_platform({});
  built_in->use_kernel_set(built_in->kernel_sets().back());
  const std::optional<std::string> fault = check_plain_layer(platform, *built_in);
  return fault ? fault : check_hybrid_layer(platform, *built_in);
}

}  // namespace lockstep::gpu
