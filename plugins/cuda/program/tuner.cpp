#include "program/tuner.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "kernels/hopper_product.h"
#include "kernels/tensors.h"
#include "program/extent.h"

namespace lockstep::gpu {
namespace {

using Method = DenseProduct::Method;

// Of one run, from a graph of several. `run` is given each one's number.
double time_on_device(
    Stream& stream, int runs, const std::function<void(int)>& run,
    const std::function<void()>& prepare = [] {}) {
  Driver& driver = stream.driver();
  const std::unique_ptr<Graph> graph = driver.capture([&] {
    for (int i = 0; i < runs; ++i) run(i);
  });
  graph->launch();
  prepare();
  const std::unique_ptr<Event> start = driver.record();
  graph->launch();
  const std::unique_ptr<Event> end = driver.record();
  stream.wait(*end);
  return end->seconds_since(*start) / runs;
}

std::string describe(const Method& method) {
  if (std::holds_alternative<DenseProduct::Algorithms>(method)) return "cuBLASLt";
  const int* index = std::get_if<int>(&method);
  const auto [rows, columns] = index != nullptr ? kTiles[*index] : std::get<TileShape>(method);
  return (index != nullptr ? "" : "Hopper ") + std::to_string(rows) + "x" + std::to_string(columns);
}

// For whoever asks why products are slow.
void report(const DenseProduct::Shape& shape, const std::string& finding) {
  if (std::getenv("LOCKSTEP_CUDA_REPORT") == nullptr) return;
  std::string outputs;
  for (const auto& [columns, has_bias] : shape.matrices) outputs += " " + std::to_string(columns);
  std::fprintf(stderr, "lockstep: from %d inputs to%s outputs: %s\n", shape.depth, outputs.c_str(),
               finding.c_str());
}

// A product of some shape on noise. Runs take their weights in turn from copies, none of
// which is in the L2 cache by then, as with a model's layers.
class Trial {
 public:
  Trial(const std::shared_ptr<Stream>& stream, const DenseProduct::Shape& shape, int max_rows)
      : stream_(*stream), driver_(stream->driver()), shape_(shape), max_rows_(max_rows) {
    lay_out(nullptr);
    memory_ = Mapping::allocate(stream, bytes_);
    lay_out(memory_->data());
    fill_with_noise(driver_, {memory_->data(), bytes_}, 1);
  }

  struct Verdict {
    Method fastest;
    double seconds = HUGE_VAL;
    std::string times;  // Of each method that has our bits.
  };

  Verdict judge(int rows) {
    const RowRange all{0, rows};
    stream_.upload(reinterpret_cast<std::byte*>(rows_), std::as_bytes(std::span(&all, 1)));
    std::vector<Method> methods = own_methods(rows);
    check_tiles_agree(methods, rows);
    if (auto algorithms = admit_library(methods.back(), rows); !algorithms.empty())
      methods.emplace_back(std::move(algorithms));

    Verdict verdict;
    for (const Method& method : methods) {
      const double seconds =
          time(rows, [&](const DenseProduct& copy) { copy.run(driver_, method, rows); });
      verdict.times += ", " + describe(method) + " " + std::to_string(std::lround(1e9 * seconds));
      if (seconds < verdict.seconds) verdict = {method, seconds, verdict.times};
    }
    return verdict;
  }

 private:
  static constexpr int kRuns = 8;

  // Where Hopper's kernel serves, the other can win only with few rows.
  std::vector<Method> own_methods(int rows) const {
    const std::vector<TileShape> of_hopper = hopper_tiles(driver_, copies_[0].product, rows);
    std::vector<Method> methods;
    for (int tile = 0; tile < kTileCount && (of_hopper.empty() || rows <= 64); ++tile) {
      const int tile_rows = kTiles[tile].rows;
      const bool is_too_small = tile + 2 < kTileCount && rows > 8 * tile_rows;
      if (!is_too_small && tile_rows <= 4 * rows + kTiles[0].rows) methods.emplace_back(tile);
    }
    methods.insert(methods.end(), of_hopper.begin(), of_hopper.end());
    return methods;
  }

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

    const size_t twice_the_cache = 2 * driver_.properties().cache_bytes;
    cache_filler_ = {take<std::byte>(start, twice_the_cache), twice_the_cache};

    copies_.clear();
    const size_t enough = bytes_ + twice_the_cache;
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
    return time_on_device(
        stream_, rows > kMaxGraphRows ? 2 : kRuns, [&](int i) { run(copies_[i % copies_.size()]); },
        [&] { read_through(driver_, cache_filler_, findings_); });
  }

  // One matrix of the first copy, by our own kernel.
  void multiply_alone(size_t matrix, const Method& tile, int rows, void* out) {
    const Library::Problem problem = shape_.problem(matrix, rows);
    const Library::Operands operands = copies_[0].operands(matrix);
    DenseProduct own{{.x = copies_[0].product.x, .factor_count = 1, .rows = rows_}};
    own.product.factors[0] = {
        .matrix = operands.matrix,
        .bias = operands.bias,
        .out = {static_cast<std::byte*>(out), padded(problem.columns), problem.columns},
        .depth = problem.depth};
    own.run(driver_, tile, rows);
  }

  // As words, of which each holds `packed` outputs.
  TensorView output_of(size_t matrix, int rows, int packed = 1) const {
    const int columns = shape_.matrices[matrix].first;
    return {copies_[0].operands(matrix).out,
            Dtype::kF32,
            {rows, columns / packed},
            {padded(columns) / packed, 1}};
  }

  // `compute` writes `out`, or returns false.
  bool gives_expected_bits(const TensorView& out, const std::function<bool()>& compute) {
    // What an earlier candidate wrote must not pass for this one's.
    const size_t bytes = sizeof(float) * out.shape[0] * out.strides[0];
    fill_with_noise(driver_, {static_cast<std::byte*>(out.data), bytes}, 2);
    if (!compute()) return false;
    Findings findings;
    auto* place = reinterpret_cast<std::byte*>(findings_);
    stream_.upload(place, std::as_bytes(std::span(&findings, 1)));
    compare_words(driver_, out, expected_, findings_);
    stream_.download(std::as_writable_bytes(std::span(&findings, 1)), place);
    return findings.faults == 0;
  }

  // It costs little to see that on the model's own shapes. All GPUs' kernel is the reference.
  void check_tiles_agree(std::span<const Method> tiles, int rows) {
    const auto run = [&](const Method& tile, void* first_output) {
      DenseProduct dense = copies_[0];
      dense.product.factors[0].out.data = static_cast<std::byte*>(first_output);
      dense.run(driver_, tile, rows);
      return true;
    };
    run(guess_tile(driver_, copies_[0].product, rows), expected_);
    const TensorView out = output_of(0, rows, shape_.is_gated ? 2 : 1);
    for (const Method& tile : tiles) {
      if (!gives_expected_bits(out, [&] { return run(tile, out.data); })) {
        throw EngineError("the platform cuda will not serve: its tile " + describe(tile) +
                          " gives other bits than the rest");
      }
    }
  }

  std::optional<Library::Algorithm> fastest_exact_algorithm(size_t matrix, const Method& tile,
                                                            int rows) {
    multiply_alone(matrix, tile, rows, expected_);
    const Library::Problem problem = shape_.problem(matrix, rows);
    Library& library = *driver_.library();
    std::optional<Library::Algorithm> best;
    double least = HUGE_VAL;
    for (const Library::Algorithm& algorithm : library.propose(problem)) {
      bool always_runs = true;  // In a graph too.
      const auto run = [&](const DenseProduct& copy) {
        return always_runs &= library.multiply(problem, algorithm, copy.operands(matrix));
      };
      if (!gives_expected_bits(output_of(matrix, rows), [&] { return run(copies_[0]); })) continue;
      const double seconds = time(rows, run);
      if (!always_runs || seconds >= least) continue;
      best = algorithm;
      least = seconds;
    }
    return best;
  }

  // None, unless every matrix has one.
  DenseProduct::Algorithms admit_library(const Method& tile, int rows) {
    DenseProduct::Algorithms algorithms;
    // The padding of a row may hold NaN, which only our own kernel is known to leave out.
    if (driver_.library() == nullptr || shape_.depth != padded(shape_.depth)) return {};
    for (size_t matrix = 0; matrix < shape_.matrices.size(); ++matrix) {
      const std::optional<Library::Algorithm> best = fastest_exact_algorithm(matrix, tile, rows);
      if (!best) return {};
      algorithms.push_back(*best);
    }
    return algorithms;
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
  std::span<std::byte> cache_filler_;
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
    for (const int rows : counts) {
      const Trial::Verdict verdict = trial.judge(rows);
      methods_[{shape, rows}] = verdict.fastest;
      report(shape, std::to_string(rows) + " rows take " + describe(verdict.fastest) +
                        "; in nanoseconds" + verdict.times);
    }
  } catch (const ModelError& error) {  // Out of memory. A guess has the same bits.
    report(shape, error.what());
  }
}

Method Tuner::method(const DenseProduct& product, int rows) const {
  const auto found = methods_.find({product.shape(), rows});
  if (found != methods_.end()) return found->second;
  const Driver& driver = stream_->driver();
  const std::vector<TileShape> of_hopper = hopper_tiles(driver, product.product, rows);
  if (rows > 64 && !of_hopper.empty()) return of_hopper.back();
  return guess_tile(driver, product.product, rows);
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
          2.0 * side * side * side / square.judge(side).seconds};
}

}  // namespace lockstep::gpu
