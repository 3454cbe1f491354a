#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "weights/table/copy_plan.h"
#include "weights/table/names.h"

namespace lockstep::weights {

/// A part of a tensor that some rank has, in an update.
struct Offer {
  TensorPart part;
  Dtype dtype = Dtype::kF32;
  int holder = 0;
  bool is_on_device = false;
  uint64_t fingerprint = 0;  ///< Only if the ledger has asked for it.
};

/// Which of the model's tensors are valid, and what the open update has brought. It sees names and
/// boxes of whole tensors, never values or shares, so every rank's copy takes the same decisions.
/// Its checks throw InvalidArgument.
class Ledger {
 public:
  using Aliases = std::map<std::string, std::string>;

  /// Starts with every tensor valid, at version 0. The engine can serve without the tensors that
  /// have the draft prefix.
  Ledger(std::span<const TensorPart> tensors, Aliases aliases, std::string draft_prefix = "");

  int64_t version() const { return version_; }
  bool is_open() const { return !received_.empty(); }
  /// Such as "model.norm.weight and 3 more tensors", or empty.
  std::string describe_missing() const;
  /// The same for the tensors that the open update has not brought whole.
  std::string describe_lacking() const;
  bool is_missing(const std::string& name) const { return missing_.contains(name); }
  bool is_whole() const { return missing_.empty(); }

  /// The tensor that is stored for a name: the embedding for a tied head.
  const std::string& stored_name(const std::string& name) const;
  /// Checks the name and the shape. It takes fused experts, which the other methods take one by
  /// one.
  void check_part(const TensorPart& part, const NameRules& rules = {}) const;
  /// For each offer, whether it must be compared with another: a replica, or a tied tensor's twin.
  std::vector<bool> needs_fingerprints(std::span<const Offer> offers) const;
  /// Adds a batch to the open update. Returns the indices of the offers that bring something new.
  std::vector<size_t> receive(std::span<const Offer> offers);
  /// Throws unless the update has at least one tensor, and has each of its tensors whole, with
  /// the scales of those in FP8 and no others.
  void check_complete() const;
  /// A short text that differs if the open update has brought other names or sizes.
  std::string summary() const;

  /// From here on, abandoning the update leaves no tensor valid.
  void begin_writing() { has_written_ = true; }
  void commit();
  /// Commits a new value for every tensor.
  void commit_all();
  void abandon();
  void discard_all();

 private:
  struct Received {
    std::vector<Box> boxes;
    int64_t elements = 0;
    uint64_t fingerprint = 0;
    bool has_codes = false;
  };

  std::string describe_needed(const std::function<bool(const std::string&)>& is_listed) const;
  Shape fused_shape(const TensorPart& part, const NameRules& rules) const;
  Shape shape_of(const std::string& name) const;
  bool is_complete(const std::string& name) const;
  const std::string* twin_of(const std::string& name) const;
  void add(const Offer& offer);
  void check_ties() const;

  std::map<std::string, Shape> shapes_;
  Aliases aliases_;
  std::string draft_prefix_;
  std::set<std::string> missing_;
  int64_t version_ = 0;
  std::map<std::string, Received> received_;
  bool has_written_ = false;
};

}  // namespace lockstep::weights
