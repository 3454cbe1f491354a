#include "program/executable.h"

namespace lockstep::gpu {
namespace {

// Only a DeviceBatch with millions of penalties or blocks outgrows its room. It then takes more,
// out of what the platform keeps free.
constexpr size_t kBatchAddresses = size_t{16} << 30;

size_t usual_batch_bytes(const Program& program, const BatchNeeds& needs) {
  const size_t tables = needs.has_window_cache ? 2 : 1;  // A window doubles the block table.
  size_t bytes = tables * (8 << 20) + 256 * program.max_rows;
  for (const Op& op : program.ops) {
    if (!op.is<op::Sample>()) continue;
    const size_t logits = program.max_rows * program.type(op.inputs[0]).width;
    bytes += lesser<size_t>(logits * sizeof(LogitAdjustment), 64 << 20);
  }
  return bytes;
}

class GraphExecutable final : public Executable {
 public:
  // `sizes` is the program as lowered without memory.
  GraphExecutable(Resources& resources, const Program& program, const CompileOptions& options,
                  const Lowered& sizes)
      : stream_(*resources.stream),
        max_rows_(program.max_rows),
        is_eager_(options.eager),
        batch_bytes_(usual_batch_bytes(program, sizes.needs)),
        arena_(resources.stream, sizes.arena_bytes),
        tables_(resources.stream, sizes.tables.size()),
        device_batch_(resources.stream, kBatchAddresses),
        lowered_(Lowering::lower(
            program, options,
            {stream_.driver(), resources.tuner, &resources.buffers, arena_.data(), tables_.data(),
             reinterpret_cast<const DeviceBatch*>(device_batch_.data())})) {
    for (const DenseProduct::Shape& shape : lowered_.products)
      resources.tuner.prepare(shape, max_rows_);
    take_memory();
  }

  ~GraphExecutable() override { stream_.settle(); }

  void launch(const Batch& batch) override {
    const int64_t outputs = std::ssize(batch.output_rows);
    const int64_t rows = greater(greater(batch.rows(), outputs), batch.most_rows);
    if (rows == 0) return;
    if (rows > max_rows_) throw EngineError("a batch has more rows than its program");
    // Ranks that communicate must agree on the extent, so it follows from numbers that all know.
    const int inputs = pad_rows(static_cast<int>(rows), max_rows_);
    const auto graph = graphs_.find(inputs);
    const bool counts_outputs = graph == graphs_.end() && batch.most_rows == 0;
    const Extent extent{inputs,
                        counts_outputs ? pad_rows(greater<int>(outputs, 1), max_rows_) : inputs};

    const Stream::Blocking blocking(stream_);
    const std::vector<std::byte> bytes =
        write_batch(lowered_.needs, batch, extent, launches_++, device_batch_.data());
    device_batch_.grow_to(bytes.size());
    stream_.upload(device_batch_.data(), bytes);
    stream_.check_dependencies();
    graph != graphs_.end() ? graph->second->launch() : queue_stages(extent);
  }

  bool suspend() override {
    for (Mapping* mapping : {&arena_, &tables_, &device_batch_}) mapping->decommit();
    // Graphs with collectives hold on to a communicator, which sleep closes.
    if (lowered_.communicates) graphs_.clear();
    return true;
  }

  void resume() override { take_memory(); }

 private:
  void take_memory() {
    arena_.grow_to(lowered_.arena_bytes);
    tables_.grow_to(lowered_.tables.size());
    device_batch_.grow_to(batch_bytes_);
    stream_.upload(tables_.data(), lowered_.tables);
    if (graphs_.empty()) capture_graphs();
  }

  // Captures all graphs now, while the caller waits. Later a capture could run out of memory, or
  // meet a trainer's wait for the whole device, which breaks a capture.
  void capture_graphs() {
    if (is_eager_ || (lowered_.communicates && !stream_.allows_graphs())) return;
    for (const int rows : padded_row_counts(max_rows_)) {
      if (rows > kMaxGraphRows) break;
      const Stream::Blocking blocking(stream_);
      graphs_[rows] = stream_.driver().capture([&] { queue_stages({rows, rows}); });
    }
  }

  void queue_stages(const Extent& extent) const {
    for (const Stage& stage : lowered_.stages) stage(extent);
  }

  Stream& stream_;
  int max_rows_;
  bool is_eager_;
  size_t batch_bytes_;
  Mapping arena_;
  Mapping tables_;
  Mapping device_batch_;
  Lowered lowered_;
  std::map<int, std::unique_ptr<Graph>> graphs_;  // By their rows.
  uint32_t launches_ = 0;
};

Lowered measure(const Resources& resources, const Program& program, const CompileOptions& options) {
  return Lowering::lower(program, options, {resources.stream->driver(), resources.tuner});
}

}  // namespace

size_t executable_bytes(const Resources& resources, const Program& program, bool eager) {
  const Lowered sizes = measure(resources, program, {.eager = eager});
  const size_t page = resources.stream->driver().properties().page_bytes;
  return round_up(sizes.arena_bytes, page) + round_up(sizes.tables.size(), page) +
         round_up(usual_batch_bytes(program, sizes.needs), page);
}

std::unique_ptr<Executable> make_executable(Resources& resources, const Program& program,
                                            const CompileOptions& options) {
  return std::make_unique<GraphExecutable>(resources, program, options,
                                           measure(resources, program, options));
}

}  // namespace lockstep::gpu
