#include "self_check.h"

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

// The layer on one platform, with the same weights on all.
class SmallLayer {
 public:
  explicit SmallLayer(Platform& platform)
      : platform_(platform), next_{platform.reserve(MemoryTag::kScratch, kBytes)} {}
  SmallLayer(const SmallLayer&) = delete;
  SmallLayer& operator=(const SmallLayer&) = delete;
  ~SmallLayer() {
    body_.reset();
    head_.reset();
    platform_.release(next_.buffer);
  }

  // Of the last `count` tokens. The first call must take them all.
  std::vector<float> compute_logits(int count) {
    if (!body_) compile();
    std::vector<TokenId> tokens(count);
    std::iota(tokens.begin(), tokens.end(), kTokens - count);
    std::vector<int32_t> blocks(ceil_div(kTokens, kBlockTokens));
    std::iota(blocks.rbegin(), blocks.rend(), 0);
    const Chunk chunk{.rows = count, .position = kTokens - count};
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

  Value add(Operation operation, std::vector<Value> inputs, Dtype dtype, int64_t width = kWidth) {
    const auto output = static_cast<Value>(program_.values.size());
    program_.values.push_back({dtype, width});
    program_.ops.push_back({std::move(operation), std::move(inputs), output});
    return output;
  }

  Value norm(Value x) { return add(op::RmsNorm{weight({kWidth}, 2), 1e-6F}, {x}, Dtype::kBF16); }

  Value linear(Value x, int64_t outputs = kWidth) {
    const Weight matrix = weight({outputs, program_.type(x).width}, 0.2F);
    return add(op::Linear{matrix}, {x}, Dtype::kF32, outputs);
  }

  Value attend(Value x) {
    const KvShape shape{Dtype::kBF16, 1, kWidth};
    const size_t block_bytes = platform_.kv_block_bytes(shape);
    const KvCache cache{shape, take(block_bytes * ceil_div(kTokens, kBlockTokens)), block_bytes};
    op::RotaryAngles angles{{1}};
    while (angles.frequencies.size() < kWidth / 2)
      angles.frequencies.push_back(0.75F * angles.frequencies.back());
    const std::vector<Value> inputs = {linear(x, 2 * kWidth), linear(x), linear(x),
                                       add(angles, {}, Dtype::kF32)};
    const Value queries = add(op::RotaryKvWrite{cache}, inputs, Dtype::kBF16, 2 * kWidth);
    return linear(add(op::PagedAttention{cache, 0, 2, 0.25F}, {queries}, Dtype::kBF16, 2 * kWidth));
  }

  void compile() {
    platform_.commit(next_, kBytes);
    logits_ = take(sizeof(float) * kTokens * kWidth);
    samples_ = take(sizeof(SampleResult) * kSamples);

    program_ = {.max_rows = kTokens};
    Value x = add(op::Embed{weight({kTokens, kWidth}, 1)}, {}, Dtype::kF32);
    x = add(op::Add(), {x, attend(norm(x))}, Dtype::kF32);
    const Value normed = norm(x);
    const Value logits =
        linear(add(op::GatedSilu(), {linear(normed), linear(normed)}, Dtype::kBF16));
    program_.ops.push_back({op::StoreRows{logits_}, {logits}});
    body_ = platform_.compile(program_, {});

    program_ = {.max_rows = kSamples};
    const Value gathered = add(op::GatherRows{logits_}, {}, Dtype::kF32);
    program_.ops.push_back({op::Sample{samples_, take(0)}, {gathered}});
    head_ = platform_.compile(program_, {});
  }

  Platform& platform_;
  Location next_;
  uint64_t drawn_ = 0;
  Program program_;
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

}  // namespace

std::optional<std::string> find_fault(Platform& platform) {
  const std::unique_ptr<Platform> built_in = make_cpu_platform({});
  built_in->use_kernel_set(built_in->kernel_sets().back());
  SmallLayer reference(*built_in);
  SmallLayer layer(platform);
  const std::vector<float> logits = layer.compute_logits(kTokens);
  if (!are_close(logits, reference.compute_logits(kTokens)))
    return "its results are far from the CPU's";

  // From the same logits, so that no rounding before them moves a border.
  const std::vector<SampleRow> rows = varied_samples();
  const std::vector<SampleResult> samples = layer.sample(logits, rows);
  if (!std::ranges::equal(samples, reference.sample(logits, rows), draw_alike))
    return "it draws other tokens than the CPU";

  if (!ends_with_bits(logits, layer.compute_logits(1)) ||
      !ends_with_bits(samples, layer.sample(logits, std::span(rows).last(1)))) {
    return "a token has other bits alone than in a batch";
  }
  return std::nullopt;
}

}  // namespace lockstep::gpu
