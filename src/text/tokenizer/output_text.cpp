#include "text/tokenizer/output_text.h"

#include <algorithm>
#include <utility>

#include "text/unicode/utf8.h"

namespace lockstep::text {
namespace {

/// The first position from which `size` bytes reach past `end`.
size_t first_overlap(size_t end, size_t size) { return end - std::min(end, size - 1); }

/// The first position from `first` on at which the rest of the text begins `stop`, or its size.
size_t start_of_partial_match(std::string_view text, std::string_view stop, size_t first = 0) {
  size_t at = std::max(first, first_overlap(text.size(), stop.size()));
  while (at < text.size() && !stop.starts_with(text.substr(at))) ++at;
  return at;
}

}  // namespace

OutputText::OutputText(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
                       const SamplingParams& params)
    : tokenizer_(&tokenizer),
      detokenizer_(tokenizer, params.skip_special_tokens, prompt),
      skips_special_tokens_(params.skip_special_tokens),
      include_stop_(params.include_stop_str_in_output) {
  for (const std::string& stop : params.stop) {
    if (!stop.empty() && utf8::is_valid(stop)) stops_.emplace_back(stop);
  }
}

std::optional<std::string> OutputText::push(TokenId id, bool may_stop) {
  if (end_) return std::nullopt;
  size_t first_new_byte = detokenizer_.text().size();
  const size_t old_settled = detokenizer_.settled();
  const size_t old_revision = detokenizer_.revision();
  detokenizer_.push(id);
  if (detokenizer_.revision() != old_revision) {
    first_new_byte = old_settled;
    while (!skipped_.empty() && skipped_.back().place > old_settled) skipped_.pop_back();
  }
  note_if_marker(id);
  const size_t skipped_bytes = note_if_skipped(id);
  return may_stop ? find_stop(first_new_byte, skipped_bytes) : std::nullopt;
}

// Only stops that hold the whole token can match it: "|" must not end a sample at <|im_start|>.
size_t OutputText::note_if_skipped(TokenId id) {
  if (stops_.empty() || tokenizer_->spelling(id, skips_special_tokens_)) return 0;
  const std::string text = tokenizer_->bytes_of(id);
  bool is_spelled_out = false;
  for (const std::string_view stop : stops_) {
    if (text.empty() || stop.find(text) == std::string_view::npos) continue;
    is_spelled_out = true;
    if (std::ranges::count(stops_with_skipped_, stop) == 0) stops_with_skipped_.push_back(stop);
  }
  if (!is_spelled_out) return 0;
  skipped_.push_back({detokenizer_.text().size(), text});
  return text.size();
}

void OutputText::note_if_marker(TokenId id) {
  if (markers_.empty() || tokenizer_->spelling(id, skips_special_tokens_)) return;
  std::string text = tokenizer_->bytes_of(id);
  if (std::ranges::count(markers_, text) == 0) return;
  // It follows the bytes of an unfinished character too, which are not in the text yet.
  Detokenizer ended = detokenizer_;
  ended.finish();
  untaken_markers_.push_back({ended.text().size(), std::move(text)});
}

// Later bytes may have finished a character, which is shorter than its stand-in.
void OutputText::move_markers_back_to(size_t place) {
  for (Skipped& marker : untaken_markers_) marker.place = std::min(marker.place, place);
}

// At least `size` bytes, if there are that many before `end`. It is built backwards.
OutputText::Tail OutputText::tail(size_t end, size_t size) const {
  Tail tail{.places = {end}};
  auto skipped =
      std::make_reverse_iterator(std::ranges::upper_bound(skipped_, end, {}, &Skipped::place));
  while (tail.text.size() < size) {
    if (skipped != skipped_.rend() && skipped->place == end) {
      tail.text.append(skipped->text.rbegin(), skipped->text.rend());
      ++skipped;
    } else if (end > 0) {
      tail.text += detokenizer_.text()[--end];
    } else {
      break;
    }
    tail.places.resize(tail.text.size() + 1, end);
  }
  std::ranges::reverse(tail.text);
  std::ranges::reverse(tail.places);
  return tail;
}

std::optional<std::string> OutputText::find_stop(size_t first_new_byte, size_t new_skipped_bytes) {
  const std::string_view text = detokenizer_.text();
  size_t first = std::string_view::npos;
  std::optional<std::string> found;
  const auto note_match = [&](std::string_view stop, size_t begin, size_t end) {
    if (begin >= first) return;
    first = begin;
    found = stop;
    end_ = include_stop_ ? end : begin;
    has_matched_ = true;
  };
  for (const std::string_view stop : stops_) {
    const size_t at = text.find(stop, first_overlap(first_new_byte, stop.size()));
    if (at != std::string_view::npos) note_match(stop, at, at + stop.size());
  }
  const size_t new_bytes = text.size() - first_new_byte + new_skipped_bytes;
  for (const std::string_view stop : stops_with_skipped_) {
    const auto [spelled, places] = tail(text.size(), new_bytes + stop.size());
    const size_t at = spelled.find(stop, first_overlap(spelled.size() - new_bytes, stop.size()));
    if (at != std::string::npos) note_match(stop, places[at], places[at + stop.size()]);
  }
  return found;
}

void OutputText::finish() {
  if (end_) return;
  detokenizer_.finish();
  end_ = detokenizer_.text().size();
  move_markers_back_to(*end_);
}

size_t OutputText::start_of_possible_stop() const {
  const std::string_view text = detokenizer_.text().substr(0, detokenizer_.settled());
  size_t start = text.size();
  if (include_stop_) return start;
  for (const std::string_view stop : stops_)
    start = std::min(start, start_of_partial_match(text, stop, taken_));
  for (const std::string_view stop : stops_with_skipped_) {
    const auto [spelled, places] = tail(text.size(), stop.size());
    start = std::min(start, places[start_of_partial_match(spelled, stop)]);
  }
  return start;
}

std::string OutputText::take() {
  const size_t end = end_ ? *end_ : start_of_possible_stop();
  const size_t begin = std::exchange(taken_, end);
  return std::string(detokenizer_.text().substr(begin, end - begin));
}

// A marker at the text's very end stays out while it may be, or is, the start of a stop string.
std::string OutputText::take_with_markers() {
  const size_t end = std::max(end_ ? *end_ : start_of_possible_stop(), taken_with_markers_);
  const bool is_uncut = include_stop_ || (end_ && !has_matched_);
  const auto is_settled = [&](const Skipped& marker) {
    const auto holds_it = [&](std::string_view stop) { return stop.starts_with(marker.text); };
    return marker.place < end ||
           (marker.place == end && (is_uncut || std::ranges::none_of(stops_, holds_it)));
  };
  std::string text;
  const auto copy_up_to = [&](size_t place) {
    place = std::max(place, taken_with_markers_);
    while (place < end && (detokenizer_.text()[place] & 0xC0) == 0x80)
      ++place;  // Within a character.
    const size_t begin = std::exchange(taken_with_markers_, place);
    text += detokenizer_.text().substr(begin, place - begin);
  };
  auto marker = untaken_markers_.begin();
  for (; marker != untaken_markers_.end() && is_settled(*marker); ++marker) {
    copy_up_to(marker->place);
    text += marker->text;
  }
  untaken_markers_.erase(untaken_markers_.begin(), marker);
  copy_up_to(end);
  return text;
}

}  // namespace lockstep::text
