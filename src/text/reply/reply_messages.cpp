// The steps of ReplyParser for harmony, whose texts stand between its markers exactly as they are.

#include <utility>

#include "base/ascii.h"
#include "text/reply/harmony.h"
#include "text/reply/reply_parser.h"

namespace lockstep::text {
namespace {

// A message may also end where the model goes straight on to a header.
const Texts& message_breaks() {
  static const Texts kBreaks = {harmony::kEnd, harmony::kReturn, harmony::kCall, harmony::kStart,
                                harmony::kChannel};
  return kBreaks;
}

}  // namespace

void ReplyParser::step_in_harmony() {
  switch (state_) {
    case State::kStart: return step_between_messages();
    case State::kHeader: return step_in_header();
    case State::kReasoning: return step_in_message(news_.reasoning, has_reasoning_);
    case State::kContent: return step_in_message(news_.content, has_content_);
    case State::kCall: return step_in_call();
  }
}

void ReplyParser::step_between_messages() {
  if (is_next(harmony::kStart) || is_next(harmony::kChannel) || is_next(harmony::kRecipient))
    return pass_marker("", State::kHeader);
  if (const std::string_view end = next_of(message_breaks()); !end.empty())
    return pass_marker(end, State::kStart);
  if (must_wait_) return;
  if (is_space(rest_.front())) return move(1, gap_);
  state_ = State::kContent;  // Text without a header
  add_text("", news_.content);
}

void ReplyParser::step_in_header() {
  if (is_next(harmony::kMessage)) return begin_message();
  if (is_next(harmony::kEnd) || is_next("\n")) return drop_unfinished_header();
  if (!must_wait_) move(1, call_);
}

void ReplyParser::begin_message() {
  move(harmony::kMessage.size(), call_);
  const harmony::Header header = harmony::read_header(call_);
  if (header.recipient.empty()) {
    state_ = header.is_analysis ? State::kReasoning : State::kContent;
    return call_.clear();
  }
  if (calls_ == nullptr || is_complete() || !header.recipient.starts_with(kFunctionsPrefix))
    return keep_call_as_text();
  is_announced_ = true;
  begin_call();
}

// It stays if the model has said something in it.
void ReplyParser::drop_unfinished_header() {
  if (harmony::read_header(call_).has_other_words) return keep_call_as_text();
  call_.clear();
  state_ = State::kStart;
}

void ReplyParser::step_in_message(std::string& to, bool& has_text) {
  if (!next_of(message_breaks()).empty()) return pass_marker("", State::kStart);
  if (must_wait_) return;
  if (std::exchange(has_text, true) && !has_text_) to += '\n';  // Between two messages
  has_text_ = true;
  move(1, to);
}

}  // namespace lockstep::text
