#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/cache_kinds.h"
#include "base/range.h"
#include "layers/lora.h"
#include "lockstep/comm/mesh.h"
#include "lockstep/plugin/recorder.h"
#include "weights/table/weight_table.h"

namespace lockstep::layers {

inline comm::Mesh mesh_of(const EngineOptions& options) {
  return {options.data_parallel_size, options.tensor_parallel_size,
          options.expert_tensor_parallel_size, options.pipeline_parallel_size};
}

/// How the outputs of a matrix are cut among some ranks.
struct Split {
  /// Shares that are multiples of `granule`, but for the last, and as even as that allows.
  static Split among(int ranks, int rank, int64_t total, int64_t granule);

  int64_t total = 0;
  Range own;
  std::vector<int64_t> widths;  ///< Of every rank.

  /// For a layer that every rank computes whole.
  static Split whole(int64_t total) { return {total, {0, total}}; }

  Split scaled(int64_t factor) const;
};

/// One layer's experts lie in slots, which are spread over the expert-parallel ranks.
struct ExpertSlots {
  std::string block;  ///< The start of their tensors' names.
  int experts = 0;
  bool has_bias = false;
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
    PerCache<Location> caches;
    PerCache<size_t> block_strides{};
    Location placements;
    Location loads;
    Location image_tokens;  ///< The embeddings that the vision encoder has made.
    Location token_slots;
    Location handed_over;  ///< The rows that the stage before has sent.
  };

  /// Loading and updates need a table of all the model's tensors. Sizes need only the rank's own,
  /// which are far fewer in a large model.
  enum class Listing : uint8_t { kAll, kOwn };

  /// Declares a part of a model in the context that it is given.
  using Build = std::function<void(Context&)>;

  Context(const Platform& platform, const EngineOptions& options, int rank, const Memory& memory,
          const weights::NameRules& rules, const weights::Precision& precision,
          Listing listing = Listing::kAll);

  bool is_first_stage() const { return mesh_.pp_rank(rank_) == 0; }
  bool is_last_stage() const { return mesh_.pp_rank(rank_) == stages() - 1; }
  int stages() const { return options_.pipeline_parallel_size; }
  /// The bytes of weights that a rank of the part's stage would hold. All ranks get one answer.
  int64_t weigh(const Build& part) const;
  /// Gives each stage consecutive layers of about the same cost, and returns this one's.
  Range divide_layers(std::span<const int64_t> costs);
  /// Lists the tensors and the linear layers of a part that another stage holds.
  void declare_elsewhere(const Build& part);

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
  /// Lets adapters apply to the rows `own` of a linear layer. The result lasts as long as the
  /// context. It is null for the layers that make drafts, which take no adapters.
  const LoraSite::Part* add_lora_site(const std::string& module, int64_t inputs, int64_t outputs,
                                      Range own);

  /// Room in each KV block for one more layer. All layers that have a window have the same.
  KvCache kv_cache(KvShape shape, int window = 0);
  /// Room in each sequence's state for one more op.
  RecurrentState recurrent_state(int64_t floats);
  /// Slots for one more layer, whose weights the caller declares next.
  ExpertSlots& add_expert_slots(std::string block, int experts, bool has_bias);

  /// Among the ranks that share experts.
  int expert_rank() const { return mesh_.mc2_rank(rank_); }
  bool lists_all_tensors() const { return listing_ == Listing::kAll; }
  /// Those of this stage.
  Range layers() const { return layers_; }
  Location handed_over() const { return memory_.handed_over; }
  Dtype compute_dtype() const { return table_.precision().compute; }
  std::optional<int> max_model_len() const { return options_.max_model_len; }
  Location image_tokens() const { return memory_.image_tokens; }
  /// Only a platform that runs ahead has them, and only where one stage embeds and draws.
  std::optional<Location> token_slots() const;
  bool wants_drafts() const { return options_.speculative_method == SpeculativeMethod::kMtp; }
  Recorder recorder(int max_rows) const;
  weights::WeightTable& table() { return table_; }
  const weights::WeightTable& table() const { return table_; }
  LoraSites& lora_sites() { return lora_sites_; }
  const PerCache<size_t>& block_bytes() const { return block_bytes_; }
  int window() const { return window_; }
  const std::vector<ExpertSlots>& expert_slots() const { return expert_slots_; }
  /// Of all layers and ranks.
  int64_t slot_count() const { return slot_count_; }

 private:
  // Matrix kernels work in tiles of outputs, and a partial tile costs as much as a whole one.
  static constexpr int64_t kOutputGranule = 32;

  const Platform& platform_;
  EngineOptions options_;
  comm::Mesh mesh_;
  int rank_;
  Memory memory_;
  Listing listing_;
  Range layers_;
  weights::WeightTable table_;
  LoraSites lora_sites_;
  PerCache<size_t> block_bytes_{};
  int window_ = 0;
  std::vector<ExpertSlots> expert_slots_;
  int64_t slot_count_ = 0;
};

}  // namespace lockstep::layers
