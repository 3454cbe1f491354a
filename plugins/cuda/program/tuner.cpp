#include "program/tuner.h"

#include <algorithm>

#include "kernels/tensors.h"
#include "program/extent.h"

namespace lockstep::gpu {
namespace {

using Method = DenseProduct::Method;

// A product of some shape on noise. Runs take their weights in turn from copies that together
// overflow the L2 cache, as a model's layers do.
class Trial {
 public:
  Trial(const std::shared_ptr<Stream>& stream, const DenseProduct::Shape& shape, int max_rows)
      : stream_(*stream), driver_(stream->driver()), shape_(shape), max_rows_(max_rows) {
    lay_out(nullptr);
    memory_ = Mapping::allocate(stream, bytes_);
    lay_out(memory_->data());
    fill_with_noise(driver_, {memory_->data(), bytes_}, 1);
  }

  // With the seconds that it takes.
  std::pair<Method, double> find_fastest(int rows) {
    const RowRange all{0, rows};
    stream_.upload(reinterpret_cast<std::byte*>(rows_), std::as_bytes(std::span(&all, 1)));
    std::vector<Method> methods;
    for (int tile = 0; tile < kTileCount; ++tile) {
      const int tile_rows = kTiles[tile].rows;
      const bool is_too_small = tile + 2 < kTileCount && rows > 8 * tile_rows;
      if (!is_too_small && tile_rows <= 4 * rows + kTiles[0].rows) methods.push_back({tile});
    }
    if (Method admitted = admit_library(methods.back().tile, rows); !admitted.algorithms.empty())
      methods.push_back(std::move(admitted));

    std::pair<Method, double> best{{}, HUGE_VAL};
    for (const Method& method : methods) {
      const double seconds =
          time(rows, [&](const DenseProduct& copy) { copy.run(driver_, method, rows); });
      if (seconds < best.second) best = {method, seconds};
    }
    return best;
  }

 private:
  static constexpr int kRuns = 8;

  template <typename T>
  T* take(std::byte* start, size_t count) {
    const size_t offset = std::exchange(bytes_, bytes_ + round_up(count * sizeof(T), kAlignment));
    return start != nullptr ? reinterpret_cast<T*>(start + offset) : nullptr;
  }

  Matrix take_matrix(std::byte* start, int width, size_t element_bytes) {
    return {take<std::byte>(start, element_bytes * max_rows_ * padded(width)), padded(width),
            width};
  }

  void lay_out(std::byte* start) {
    bytes_ = 0;
    rows_ = take<RowRange>(start, 1);
    findings_ = take<Findings>(start, 1);
    DenseProduct dense{{.x = take_matrix(start, shape_.depth, sizeof(Bf16)), .rows = rows_}};
    dense.workspace = take<std::byte>(start, Library::kWorkspaceBytes);
    Product& product = dense.product;
    int widest = 0;
    for (const auto& [columns, has_bias] : shape_.matrices) {
      product.factors[product.factor_count++] = {
          .bias = has_bias ? take<float>(start, columns) : nullptr,
          .out = take_matrix(start, columns, sizeof(float)),
          .depth = shape_.depth};
      widest = greater(widest, columns);
    }
    expected_ = take_matrix(start, widest, sizeof(float)).data;

    copies_.clear();
    const size_t enough = bytes_ + 2 * driver_.properties().cache_bytes;
    while (copies_.size() < kRuns && bytes_ <= enough) {
      for (Factor& factor : std::span(product.factors, product.factor_count))
        factor.matrix = take<Bf16>(start, size_t{1} * factor.out.width * padded(shape_.depth));
      copies_.push_back(shape_.is_gated ? gated(dense) : dense);
    }
  }

  DenseProduct gated(DenseProduct dense) const {
    Factor* factors = dense.product.factors;
    dense.halves = {factors[0].out, factors[1].out};
    factors[0].up = factors[1].matrix;
    factors[0].up_bias = factors[1].bias;
    factors[0].out.data = expected_;
    dense.product.factor_count = 1;
    dense.product.epilogue = Epilogue::kGated;
    return dense;
  }

  double time(int rows, const std::function<void(const DenseProduct&)>& run) {
    return time_on_device(stream_, rows > kMaxGraphRows ? 2 : kRuns,
                          [&](int i) { run(copies_[i % copies_.size()]); });
  }

  bool gives_expected_bits(const Library::Problem& problem, const Library::Algorithm& algorithm,
                           const Library::Operands& operands) {
    const TensorView out{
        operands.out, Dtype::kF32, {problem.rows, problem.columns}, {padded(problem.columns), 1}};
    // What an earlier algorithm wrote must not pass for this one's.
    fill_with_noise(
        driver_, {static_cast<std::byte*>(out.data), sizeof(float) * problem.rows * out.strides[0]},
        2);
    if (!driver_.library()->multiply(problem, algorithm, operands)) return false;
    Findings findings;
    auto* place = reinterpret_cast<std::byte*>(findings_);
    stream_.upload(place, std::as_bytes(std::span(&findings, 1)));
    compare_words(driver_, out, expected_, findings_);
    stream_.download(std::as_writable_bytes(std::span(&findings, 1)), place);
    return findings.faults == 0;
  }

  std::optional<Library::Algorithm> fastest_exact_algorithm(size_t matrix, int tile, int rows) {
    const Library::Problem problem = shape_.problem(matrix, rows);
    const Library::Operands operands = copies_[0].operands(matrix);
    DenseProduct own{{.x = copies_[0].product.x, .factor_count = 1, .rows = rows_}};
    own.product.factors[0] = {.matrix = operands.matrix,
                              .bias = operands.bias,
                              .out = {expected_, padded(problem.columns), problem.columns},
                              .depth = problem.depth};
    own.run(driver_, {tile}, rows);

    Library& library = *driver_.library();
    std::optional<Library::Algorithm> best;
    double least = HUGE_VAL;
    for (const Library::Algorithm& algorithm : library.propose(problem)) {
      if (!gives_expected_bits(problem, algorithm, operands)) continue;
      const double seconds = time(rows, [&](const DenseProduct& copy) {
        library.multiply(problem, algorithm, copy.operands(matrix));
      });
      if (seconds < least) best = algorithm;
      least = lesser(least, seconds);
    }
    return best;
  }

  // Without algorithms, unless every matrix has one.
  Method admit_library(int tile, int rows) {
    Method method;
    // The padding of a row may hold NaN, which only our own kernel is known to leave out.
    if (driver_.library() == nullptr || shape_.depth != padded(shape_.depth)) return {};
    for (size_t matrix = 0; matrix < shape_.matrices.size(); ++matrix) {
      const std::optional<Library::Algorithm> best = fastest_exact_algorithm(matrix, tile, rows);
      if (!best) return {};
      method.algorithms.push_back(*best);
    }
    return method;
  }

  Stream& stream_;
  Driver& driver_;
  DenseProduct::Shape shape_;
  int max_rows_;
  size_t bytes_ = 0;
  std::unique_ptr<Mapping> memory_;
  RowRange* rows_ = nullptr;
  Findings* findings_ = nullptr;
  std::byte* expected_ = nullptr;
  std::vector<DenseProduct> copies_;
};

}  // namespace

void Tuner::prepare(const DenseProduct::Shape& shape, int max_rows) {
  if (stream_->driver().library() == nullptr) return;
  std::vector<int> counts = padded_row_counts(max_rows);
  std::erase_if(counts, [&](int rows) { return methods_.contains({shape, rows}); });
  if (counts.empty()) return;
  try {
    Trial trial(stream_, shape, counts.back());
    for (const int rows : counts) methods_[{shape, rows}] = trial.find_fastest(rows).first;
  } catch (const ModelError&) {  // NOLINT(bugprone-empty-catch): a guess has the same bits.
  }
}

Method Tuner::method(const DenseProduct& product, int rows) const {
  const auto found = methods_.find({product.shape(), rows});
  if (found != methods_.end()) return found->second;
  return {guess_tile(stream_->driver(), product.product, rows)};
}

double time_on_device(Stream& stream, int runs, const std::function<void(int)>& run) {
  Driver& driver = stream.driver();
  const std::unique_ptr<Graph> graph = driver.capture([&] {
    for (int i = 0; i < runs; ++i) run(i);
  });
  graph->launch();
  const std::unique_ptr<Event> start = driver.record();
  graph->launch();
  const std::unique_ptr<Event> end = driver.record();
  stream.wait(*end);
  return end->seconds_since(*start) / runs;
}

Roofline measure_device(const std::shared_ptr<Stream>& stream) {
  Driver& driver = stream->driver();
  const size_t bytes = 32 * driver.properties().cache_bytes;
  const std::unique_ptr<Mapping> memory = Mapping::allocate(stream, bytes + sizeof(Findings));
  auto* findings = reinterpret_cast<Findings*>(memory->data() + bytes);
  fill_with_noise(driver, {memory->data(), bytes}, 1);
  const double reading = time_on_device(
      *stream, 8, [&](int) { read_through(driver, {memory->data(), bytes}, findings); });

  const int side = round_up(48 * driver.properties().multiprocessors, 128);
  Trial square(stream, {.depth = side, .matrices = {{side, false}}}, side);
  return {static_cast<double>(bytes) / reading,
          2.0 * side * side * side / square.find_fastest(side).second};
}

}  // namespace lockstep::gpu
