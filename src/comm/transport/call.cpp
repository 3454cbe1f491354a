#include "comm/transport/call.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace lockstep::comm {
namespace {

constexpr const char* kOpNames[] = {"all_reduce", "reduce_scatter", "all_gather",
                                    "gather",     "all_to_all",     "broadcast",
                                    "barrier",    "send",           "recv"};
constexpr const char* kCargoSuffixes[] = {"", "_bytes", "_tensors"};
constexpr const char* kReductionNames[] = {"sum", "min", "max", "product"};

template <typename T>
uint64_t code(T value) {
  return static_cast<uint64_t>(value);
}

template <typename T>
uint64_t code(std::optional<T> value) {
  return value ? code(*value) + 1 : 0;
}

}  // namespace

uint64_t fingerprint(const TensorView& view) {
  uint64_t state = fingerprint(0, code(view.dtype) << 8 | view.ndim());
  for (const int64_t extent : view.shape) state = fingerprint(state, extent);
  return state;
}

uint64_t fingerprint(Backend::Views views) {
  uint64_t state = 0;
  for (const TensorView& view : views) state = fingerprint(state, fingerprint(view));
  return state;
}

std::string describe(const TensorView& view) {
  return fmt::format("{} {}", to_string(view.dtype), to_string(view.shape));
}

std::string CallLog::Entry::title() const {
  return fmt::format("{}{} #{}", kOpNames[code(call_.op)], kCargoSuffixes[code(call_.cargo)],
                     number_);
}

std::string CallLog::Entry::describe() const {
  std::vector<std::string> details;
  if (shape_) details.push_back(comm::describe({nullptr, dtype_, *shape_}));
  if (call_.reduction) details.emplace_back(kReductionNames[code(*call_.reduction)]);
  if (call_.member) {
    details.push_back(fmt::format("{} {}", call_.is_collective() ? "root" : "peer", *call_.member));
  }
  if (call_.dim) details.push_back(fmt::format("dim {}", *call_.dim));
  if (call_.gather_dim) details.push_back(fmt::format("gather_dim {}", *call_.gather_dim));
  return details.empty() ? title() : fmt::format("{} ({})", title(), fmt::join(details, ", "));
}

uint64_t CallLog::Entry::signature() const {
  const uint64_t op = code(call_.is_collective() ? call_.op : Op::kSend);
  const uint64_t root = call_.is_collective() ? code(call_.member) : 0;
  const uint64_t fields = op | code(call_.cargo) << 4 | code(call_.reduction) << 8 |
                          code(call_.dim) << 12 | code(call_.gather_dim) << 16 | root << 20;
  return fingerprint(fingerprint(0, number_), fields | code(group_) << 44);
}

int CallLog::enrol(const std::string& group_name) {
  const auto group = std::ranges::find(group_names_, group_name) - group_names_.begin();
  if (group == std::ssize(group_names_)) group_names_.push_back(group_name);
  return static_cast<int>(group);
}

const CallLog::Entry& CallLog::record(int group, const Call& call) {
  Entry& entry = entries_[total_++ % entries_.size()];
  entry.call_ = call;
  entry.call_.tensor = nullptr;
  entry.group_ = group;
  entry.number_ = call.is_collective() ? ++collective_count_ : ++pair_counts_[*call.member];
  entry.dtype_ = call.tensor != nullptr ? call.tensor->dtype : Dtype::kU8;
  entry.shape_ = call.tensor != nullptr ? std::optional(call.tensor->shape) : std::nullopt;
  if (call.is_collective()) {
    history_ = fingerprint(history_ + entry.signature(), call.shapes + code(entry.dtype_));
  }
  return entry;
}

std::string CallLog::describe(const Entry& entry) const {
  if (group_names_.size() < 2) return entry.describe();
  return fmt::format("{} on group {}", entry.describe(), group_names_[entry.group_]);
}

std::string CallLog::describe(std::string_view indent) const {
  std::vector<std::string> lines;
  for (uint64_t i = total_ - std::min<uint64_t>(total_, entries_.size()); i < total_; ++i) {
    lines.push_back(fmt::format("{}{}", indent, describe(entries_[i % entries_.size()])));
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace lockstep::comm
