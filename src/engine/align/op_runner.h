#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/align/op_parts.h"
#include "engine/align/recorded_model.h"
#include "platform/region.h"

namespace lockstep::engine {

/// Runs one op of a model on a caller's tensors. Each call packs the op's weights into the same
/// scratch memory, so a trainer holds no second copy of the model. That also makes the same op of
/// every layer one program, which is compiled once.
class OpRunner {
 public:
  OpRunner(Platform& platform, const RecordedModel& model);

  void run(size_t op, const ModelOps::Call& call, const TensorView& output);

 private:
  struct Compiled {
    std::unique_ptr<Executable> executable;
    int max_rows = 0;
    std::vector<Location> places;  // Of each input, and then of the output.
  };

  void check_values(size_t op, const ModelOps::Call& call, const TensorView& output) const;
  void add_adapter(Op& op, const ModelOps::Adapter& adapter) const;
  void write_weights(const OpParts& parts, std::span<const TensorView> values);
  Compiled compile(size_t op, std::vector<Op> ops);
  Location take_rows(const Compiled& compiled, const ValueType& type, size_t& offset);
  void launch(const Compiled& compiled, const ModelOps::Call& call, size_t block_bytes,
              size_t state_bytes, const TensorView& output);

  Platform& platform_;
  const RecordedModel& model_;
  Region weights_;
  Region kv_cache_;
  Region rows_;
  std::map<std::string, Compiled> programs_;
};

}  // namespace lockstep::engine
