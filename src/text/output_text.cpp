#include "text/output_text.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace lockstep::text {
namespace {

/// The first position from which `size` bytes reach past `end`.
size_t first_overlap(size_t end, size_t size) { return end - std::min(end, size - 1); }

}  // namespace

OutputText::OutputText(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
                       const SamplingParams& params)
    : detokenizer_(tokenizer, params.skip_special_tokens, prompt),
      include_stop_(params.include_stop_str_in_output) {
  for (const std::string& stop : params.stop) {
    if (!stop.empty() && utf8::is_valid(stop)) stops_.emplace_back(stop);
  }
}

std::optional<std::string> OutputText::push(TokenId id, bool may_stop) {
  if (end_) return std::nullopt;
  const size_t old_size = detokenizer_.text().size();
  const size_t old_settled = detokenizer_.settled();
  const size_t old_revision = detokenizer_.revision();
  detokenizer_.push(id);
  if (!may_stop) return std::nullopt;
  return find_stop(detokenizer_.revision() == old_revision ? old_size : old_settled);
}

std::optional<std::string> OutputText::find_stop(size_t first_new_byte) {
  size_t begin = std::string_view::npos;
  std::string_view found;
  for (const std::string_view stop : stops_) {
    const size_t at = detokenizer_.text().find(stop, first_overlap(first_new_byte, stop.size()));
    if (at < begin) {
      begin = at;
      found = stop;
    }
  }
  if (found.empty()) return std::nullopt;
  end_ = include_stop_ ? begin + found.size() : begin;
  return std::string(found);
}

void OutputText::finish() {
  if (end_) return;
  detokenizer_.finish();
  end_ = detokenizer_.text().size();
}

size_t OutputText::start_of_possible_stop() const {
  const std::string_view text = detokenizer_.text().substr(0, detokenizer_.settled());
  size_t start = text.size();
  if (include_stop_) return start;
  for (const std::string_view stop : stops_) {
    for (size_t at = std::max(taken_, first_overlap(text.size(), stop.size())); at < start; ++at) {
      if (stop.starts_with(text.substr(at))) start = at;
    }
  }
  return start;
}

std::string OutputText::take() {
  const size_t end = end_ ? *end_ : start_of_possible_stop();
  const size_t begin = std::exchange(taken_, end);
  return std::string(detokenizer_.text().substr(begin, end - begin));
}

}  // namespace lockstep::text
