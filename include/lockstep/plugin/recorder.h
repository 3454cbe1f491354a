#pragma once

#include <map>
#include <vector>

#include "lockstep/export.h"
#include "lockstep/plugin/program.h"

namespace lockstep {

/// Builds a Program op by op. See program.h for what the ops do.
class LOCKSTEP_API Recorder {
 public:
  /// What record() returns for an op that has no output.
  static constexpr Value kNoValue{-1};

  Recorder(Dtype compute_dtype, int max_rows, int rank, int group_size);

  /// Appends the op and returns its output. An op that would change nothing, such as a collective
  /// in a group of one, is left out, and its input is returned.
  Value record(Operation operation, std::vector<Value> inputs = {});

  /// `x` as the input of matrices of that dtype. For int8 it is quantised, once for all of them.
  Value operand(Value x, Dtype matrices);
  /// Records a Linear, with the inputs that its matrix and its adapters need.
  Value linear(Value x, const op::Linear& linear);

  const ValueType& type(Value value) const { return program_.type(value); }
  Program finish() && { return std::move(program_); }

 private:
  Dtype compute_dtype_;
  Program program_;
  std::map<Value, Value> quantized_;
};

}  // namespace lockstep
