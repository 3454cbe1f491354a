#pragma once

#include <lockstep/plugin/platform.h>

#include <set>

#include "kernels/kv_cache.h"
#include "kernels/moves.h"
#include "kernels/recurrent.h"
#include "program/batch_writer.h"
#include "program/tuner.h"
#include "runtime/buffers.h"

namespace lockstep::gpu {

/// Queues some kernels. It reads nothing of the batch but its extent, so a graph can hold them.
using Stage = std::function<void(const Extent&)>;

/// Which of a DeviceBatch's rows a value has.
struct Rows {
  const RowSet* set = nullptr;
  bool are_outputs = false;
  int sharers = 1;

  const RowRange* range() const { return sharers > 1 ? &set->own : &set->all; }
  int bound(const Extent& extent) const {
    return ceil_div(are_outputs ? extent.outputs : extent.inputs, sharers);
  }
};

/// A program as kernels, and what they need.
struct Lowered {
  std::vector<Stage> stages;
  size_t arena_bytes = 0;
  std::vector<std::byte> tables;  ///< What that memory must hold before a launch.
  BatchNeeds needs;
  std::set<DenseProduct::Shape> products;
  bool communicates = false;
};

/// The state of turning a program into stages. Values and workspaces share one arena, by their
/// lifetimes.
class Lowering {
 public:
  /// Without `buffers` the stages cannot run, but all sizes are right.
  struct Target {
    Driver& driver;
    const Tuner& tuner;
    const Buffers* buffers = nullptr;
    std::byte* arena = nullptr;
    std::byte* tables = nullptr;
    const DeviceBatch* batch = nullptr;
  };

  static Lowered lower(const Program& program, const CompileOptions& options, const Target& target);

  const Program& program() const { return program_; }
  const CompileOptions& options() const { return options_; }
  Driver& driver() const { return target_.driver; }
  const Tuner& tuner() const { return target_.tuner; }
  const DeviceBatch* batch() const { return target_.batch; }
  Lowered& result() { return result_; }

  template <typename T>
  T* address(Location location) const {
    if (target_.buffers == nullptr) return nullptr;
    return reinterpret_cast<T*>(target_.buffers->address(location));
  }

  template <typename T>
  T* address(const std::optional<Location>& location) const {
    return location ? address<T>(*location) : nullptr;
  }

  const Bf16* matrix(const Weight& weight) const;
  const float* vector(const std::optional<Weight>& weight) const {
    return weight ? address<float>(weight->location) : nullptr;
  }
  /// These two also have every batch describe its use of such memory.
  KvView view(const KvCache& cache);
  StateView view(const RecurrentState& state);

  Matrix input(const Op& op, size_t index = 0) const { return values_.at(op.inputs[index]); }
  /// An input for which reads_in_place() holds, or any other of float32.
  ColumnView columns(const Op& op, size_t index) const;
  /// Whether the output of an op::Columns needs no memory, since all read it in place.
  bool is_view(Value value) const { return views_.contains(value); }
  /// Gives the op's output its memory.
  Matrix output(const Op& op);
  Rows rows(Value value) const;
  int element_bytes(Value value) const;
  /// Whether any op after that one reads the value.
  bool outlives(Value value, const Op& op) const { return last_readers_.at(value) > &op; }

  /// Memory that lasts until the next ops are lowered.
  template <typename T>
  T* workspace(size_t count) {
    return reinterpret_cast<T*>(take(count * sizeof(T), nullptr));
  }

  template <typename T>
  Matrix workspace(int64_t rows, int64_t width) {
    return {take(sizeof(T) * rows * padded(width), nullptr), padded(width),
            static_cast<int>(width)};
  }

  /// Memory that starts with these items.
  template <typename T>
  T* table(const std::vector<T>& items) {
    return reinterpret_cast<T*>(add_table(std::as_bytes(std::span(items))));
  }

  void add(Stage stage) { result_.stages.push_back(std::move(stage)); }
  /// A group that the stages will call. It is null if they cannot run.
  Backend* use_group(Backend* group);

 private:
  struct Allocation {
    size_t bytes = 0;
    const Op* last_reader = nullptr;
  };

  Lowering(const Program& program, const CompileOptions& options, const Target& target);

  void find_views();
  size_t lower_next(std::span<const Op> ops);
  std::byte* take(size_t bytes, const Op* last_reader);
  std::byte* add_table(std::span<const std::byte> bytes);

  const Program& program_;
  const CompileOptions& options_;
  Target target_;
  Lowered result_;
  std::map<Value, const Op*> last_readers_;
  std::map<Value, Matrix> values_;
  std::map<Value, const Op*> views_;          // With the op::Columns that makes each.
  std::map<size_t, Allocation> allocations_;  // By offset.
};

}  // namespace lockstep::gpu
