#include "weights/load/ledger.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "weights/files/coded_tensor.h"
#include "weights/table/arriving_codes.h"
#include "weights/table/fused_experts.h"

namespace lockstep::weights {
namespace {

// For each offer, the first one of the same part: itself, unless another rank holds a replica.
std::vector<size_t> find_originals(std::span<const Offer> offers) {
  std::vector<size_t> originals;
  std::map<std::string_view, std::vector<size_t>> distinct;
  for (const Offer& offer : offers) {
    std::vector<size_t>& earlier = distinct[offer.part.name];
    auto original = std::ranges::find_if(earlier, [&](size_t other) {
      return offers[other].part.box == offer.part.box && offers[other].holder != offer.holder;
    });
    if (original == earlier.end()) original = earlier.insert(original, originals.size());
    originals.push_back(*original);
  }
  return originals;
}

}  // namespace

Ledger::Ledger(std::span<const TensorPart> tensors, Aliases aliases, std::string draft_prefix)
    : aliases_(std::move(aliases)), draft_prefix_(std::move(draft_prefix)) {
  for (const TensorPart& tensor : tensors) shapes_.emplace(tensor.name, tensor.shape);
}

std::string Ledger::describe_missing() const {
  if (missing_.empty()) return "";
  return describe_needed([&](const std::string& name) { return is_missing(name); });
}

std::string Ledger::describe_lacking() const {
  if (!is_open()) return "";
  return describe_needed([&](const std::string& name) {
    const std::string* twin = twin_of(name);
    if (is_complete(name))
      return received_.at(name).has_codes && !is_complete(fp8_scales_name(name));
    return twin == nullptr || !is_complete(*twin);
  });
}

std::string Ledger::describe_needed(
    const std::function<bool(const std::string&)>& is_listed) const {
  constexpr size_t kNamed = 3;
  std::string text;
  size_t count = 0;
  for (const auto& [name, shape] : shapes_) {
    if (!is_listed(name) || (!draft_prefix_.empty() && name.starts_with(draft_prefix_))) continue;
    if (++count <= kNamed) text += (count > 1 ? ", " : "") + name;
  }
  if (count > kNamed) text += fmt::format(" and {} more", count - kNamed);
  return text;
}

const std::string& Ledger::stored_name(const std::string& name) const {
  const auto alias = aliases_.find(name);
  return alias != aliases_.end() ? alias->second : name;
}

void Ledger::check_part(const TensorPart& part, const NameRules& rules) const {
  Shape shape = shape_of(part.name);
  if (shape.ndim() == 0) shape = fused_shape(part, rules);
  if (shape.ndim() == 0) fail<InvalidArgument>("the model has no tensor {}", part.name);
  if (shape != part.shape) {
    fail<InvalidArgument>("{} has the shape {}, but the model's is {}", part.name,
                          to_string(part.shape), to_string(shape));
  }
}

// Of one of the model's tensors or of a matrix's scales in FP8, or no shape.
Shape Ledger::shape_of(const std::string& name) const {
  const std::optional<std::string> codes = fp8_codes_name(name);
  const auto found = shapes_.find(stored_name(codes.value_or(name)));
  if (found == shapes_.end() || (codes && found->second.ndim() != 2)) return {};
  return codes ? fp8_scales_of({*codes, found->second}).shape : found->second;
}

// What the model's experts would have under that name, or no shape.
Shape Ledger::fused_shape(const TensorPart& part, const NameRules& rules) const {
  if (!FusedExperts::is_fused(part.name)) return {};
  const FusedExperts fused(rules, part.name, part.shape);
  Shape shape;
  for (int64_t expert = 0;; ++expert) {
    const auto found = shapes_.find(fused.tensors_of(expert).front().name);
    if (found == shapes_.end()) break;
    shape = fused.shape_for(expert + 1, found->second);
  }
  return shape;
}

std::vector<bool> Ledger::needs_fingerprints(std::span<const Offer> offers) const {
  const std::vector<size_t> originals = find_originals(offers);
  std::vector<bool> needed(offers.size());
  for (size_t i = 0; i < offers.size(); ++i) {
    if (originals[i] != i || twin_of(offers[i].part.name) != nullptr)
      needed[i] = needed[originals[i]] = true;
  }
  return needed;
}

std::vector<size_t> Ledger::receive(std::span<const Offer> offers) {
  std::vector<size_t> useful;
  for (size_t i = 0; i < offers.size(); ++i) {
    const std::string* twin = twin_of(offers[i].part.name);
    if (twin == nullptr || !is_complete(*twin)) useful.push_back(i);
  }
  const std::vector<size_t> originals = find_originals(offers);
  for (size_t i = 0; i < offers.size(); ++i) {
    const Offer& original = offers[originals[i]];
    if (originals[i] == i) add(original);
    if (offers[i].fingerprint != original.fingerprint) {
      fail<InvalidArgument>("ranks {} and {} hold different values for {}", original.holder,
                            offers[i].holder, original.part.name);
    }
  }
  check_ties();
  return useful;
}

void Ledger::add(const Offer& offer) {
  const bool has_codes = offer.dtype == Dtype::kF8;
  Received& received =
      received_.try_emplace(offer.part.name, Received{.has_codes = has_codes}).first->second;
  if (received.has_codes != has_codes)
    fail<InvalidArgument>("the update holds only a part of {} in FP8", offer.part.name);
  const Box& box = offer.part.box;
  if (box.numel() == 0) return;
  if (std::ranges::any_of(received.boxes,
                          [&](const Box& other) { return intersect(box, other).has_value(); })) {
    fail<InvalidArgument>("the update holds {}, or a part of it, twice", offer.part.name);
  }
  received.boxes.push_back(box);
  received.elements += box.numel();
  received.fingerprint += offer.fingerprint;
}

void Ledger::check_ties() const {
  for (const auto& [alias, name] : aliases_) {
    if (!is_complete(alias) || !is_complete(name)) continue;
    if (received_.at(alias).fingerprint != received_.at(name).fingerprint) {
      fail<InvalidArgument>("the model ties {} to {}, but in the update they differ", alias, name);
    }
  }
}

void Ledger::check_complete() const {
  if (received_.empty()) fail<InvalidArgument>("the update is empty");
  for (const auto& [name, received] : received_) {
    if (!is_complete(name)) {
      fail<InvalidArgument>("the update holds only {} of the {} elements of {}", received.elements,
                            shape_of(name).numel(), name);
    }
    if (received.has_codes && !received_.contains(fp8_scales_name(name)))
      fail<InvalidArgument>("{} is in FP8, but the update lacks {}", name, fp8_scales_name(name));
    const std::optional<std::string> codes = fp8_codes_name(name);
    if (codes && !(received_.contains(*codes) && received_.at(*codes).has_codes))
      fail<InvalidArgument>("the update holds {}, but not {} in FP8", name, *codes);
  }
}

std::string Ledger::summary() const {
  uint64_t hash = 0;
  for (const auto& [name, received] : received_)
    hash = hash_combine(hash_bytes(name).low ^ hash, received.elements);
  return fmt::format("{} tensors (list {:x})", received_.size(), hash);
}

void Ledger::commit() {
  for (const auto& [name, received] : received_) missing_.erase(stored_name(name));
  ++version_;
  received_.clear();
  has_written_ = false;
}

void Ledger::commit_all() {
  missing_.clear();
  commit();
}

void Ledger::abandon() {
  if (has_written_) discard_all();
  received_.clear();
  has_written_ = false;
}

void Ledger::discard_all() {
  for (const auto& [name, shape] : shapes_) missing_.insert(name);
}

bool Ledger::is_complete(const std::string& name) const {
  const auto received = received_.find(name);
  return received != received_.end() && received->second.elements == shape_of(name).numel();
}

const std::string* Ledger::twin_of(const std::string& name) const {
  for (const auto& [alias, stored] : aliases_) {
    if (name == alias) return &stored;
    if (name == stored) return &alias;
  }
  return nullptr;
}

}  // namespace lockstep::weights
