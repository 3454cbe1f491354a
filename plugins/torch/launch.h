#pragma once

#include <lockstep/plugin/platform.h>

#include <any>
#include <map>
#include <typeindex>

#include "memory.h"

namespace lockstep::aten {

/// One launch of a program, as its ops see it. The batch stays on the host, where the ops work out
/// the indices that they upload. So they need nothing back from the device.
class Launch {
 public:
  struct Rows {
    int64_t first = 0;
    int64_t count = 0;
  };

  Launch(const Accelerator& own_accelerator, const Memory& own_memory, const Program& own_program,
         const CompileOptions& own_options, const Batch& own_batch, int64_t own_number)
      : accelerator(own_accelerator),
        memory(own_memory),
        program(own_program),
        options(own_options),
        batch(own_batch),
        number(own_number) {}

  /// How many rows such a value has over all ranks, and which of them this rank has.
  int64_t all_rows(const ValueType& type) const;
  Rows rows_of(const ValueType& type) const;

  at::Tensor upload_indices(std::span<const int32_t> indices) const {
    return accelerator.upload(std::vector<int64_t>(indices.begin(), indices.end()));
  }

  /// What `make` returned the first time, for the work that all layers have in common.
  template <typename Make>
  const auto& once(const std::vector<int64_t>& key, const Make& make) {
    using Result = decltype(make());
    std::any& result = results_[{typeid(Result), key}];
    if (!result.has_value()) result = make();
    return std::any_cast<const Result&>(result);
  }

  const Accelerator& accelerator;
  const Memory& memory;
  const Program& program;
  const CompileOptions& options;
  const Batch& batch;
  const int64_t number;  ///< Counts the program's launches.

 private:
  std::map<std::pair<std::type_index, std::vector<int64_t>>, std::any> results_;
};

/// One op in a launch. Values are matrices; an int8 value is float32 that has been rounded.
struct Call {
  Launch& launch;
  const Op& op;
  const std::vector<at::Tensor>& values;

  const at::Tensor& input(size_t index = 0) const {
    return values[static_cast<size_t>(op.inputs[index])];
  }
  const ValueType& input_type(size_t index = 0) const {
    return launch.program.type(op.inputs[index]);
  }
  const ValueType& output_type() const { return launch.program.type(*op.output); }

  at::Tensor empty_output() const;
  /// Rounds a result to the output's dtype.
  at::Tensor as_output(const at::Tensor& result) const;
};

}  // namespace lockstep::aten
