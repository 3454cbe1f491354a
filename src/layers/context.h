#pragma once

#include <string>
#include <vector>

#include "base/range.h"
#include "layers/lora.h"
#include "lockstep/plugin/recorder.h"
#include "weights/table/weight_table.h"

namespace lockstep::layers {

/// How the outputs of a matrix are cut among some ranks.
struct Split {
  /// Shares that are multiples of `granule`, but for the last, and as even as that allows.
  static Split among(int ranks, int rank, int64_t total, int64_t granule);

  int64_t total = 0;
  Range own;
  std::vector<int64_t> widths;  ///< Of every rank.

  Split scaled(int64_t factor) const;
};

/// One layer's experts lie in slots, which are spread over the expert-parallel ranks.
struct ExpertSlots {
  std::string block;  ///< The start of their tensors' names.
  int experts = 0;
  Split slots;
  /// This rank's slots follow one another, in the weight table and in memory.
  size_t first_part = 0;
  Location start;
  size_t slot_bytes = 0;
  Location placement;  ///< See op::Experts.
  Location load;

  /// Spare slots start with copies of the first experts.
  int first_expert_in(int64_t slot) const { return static_cast<int>(slot % experts); }
};

/// What layers are built in: one rank's place in the mesh, and its memory.
class Context {
 public:
  struct Memory {
    Location weights;
    Location kv_cache;
    size_t kv_block_stride = 0;
    Location placements;
    Location loads;
    Location image_tokens;  ///< The embeddings that the vision encoder has made.
    Location token_slots;
  };

  Context(const Platform& platform, const EngineOptions& options, int rank, const Memory& memory,
          const weights::NameRules& rules);

  /// Divides outputs among the tensor-parallel ranks.
  Split split(int64_t total, int64_t granule = kOutputGranule) const;
  /// Divides them among the ranks that hold parts of the same experts.
  Split split_expert(int64_t total) const;

  /// Declares that this rank holds the rows `own` of a matrix [outputs, inputs].
  Weight matrix(std::string name, int64_t outputs, int64_t inputs, Range own,
                weights::WeightTable::Layout layout = weights::WeightTable::Layout::kAsStored);
  /// The same of any tensor. Its later axes together are the matrix's inputs.
  Weight rows(std::string name, const Shape& shape, Range own);
  Weight vector(std::string name, int64_t size, Range own);
  /// Lets adapters apply to a linear layer. The site lasts as long as the context. Returns null for
  /// the layers that make drafts, which take no adapters.
  const LoraSite* add_lora_site(const std::string& module, int64_t inputs, const Split& outputs);
  /// Room in each KV block for one more layer.
  KvCache kv_cache(int heads, int head_dim, int latent_dim = 0);
  /// Slots for one more layer, whose weights the caller declares next.
  ExpertSlots& add_expert_slots(std::string block, int experts);

  int rank() const { return rank_; }
  Location image_tokens() const { return memory_.image_tokens; }
  /// Only a platform that runs ahead has them.
  std::optional<Location> token_slots() const;
  bool wants_drafts() const { return options_.speculative_method == SpeculativeMethod::kMtp; }
  Recorder recorder(int max_rows) const;
  weights::WeightTable& table() { return table_; }
  const weights::WeightTable& table() const { return table_; }
  LoraSites& lora_sites() { return lora_sites_; }
  size_t kv_block_bytes() const { return kv_block_bytes_; }
  const std::vector<ExpertSlots>& expert_slots() const { return expert_slots_; }
  /// Of all layers and ranks.
  int64_t slot_count() const { return slot_count_; }

 private:
  // Matrix kernels work in tiles of outputs, and a partial tile costs as much as a whole one.
  static constexpr int64_t kOutputGranule = 32;

  const Platform& platform_;
  EngineOptions options_;
  int rank_;
  Memory memory_;
  weights::WeightTable table_;
  LoraSites lora_sites_;
  size_t kv_block_bytes_ = 0;
  std::vector<ExpertSlots> expert_slots_;
  int64_t slot_count_ = 0;
};

}  // namespace lockstep::layers
