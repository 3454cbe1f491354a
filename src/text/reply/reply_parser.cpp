#include "text/reply/reply_parser.h"

#include <algorithm>
#include <utility>

#include "base/ascii.h"
#include "text/reply/python_literals.h"

namespace lockstep::text {
namespace {

// Nine letters or digits, since Mistral's templates refuse any other id.
std::string call_id(uint64_t bits) {
  constexpr std::string_view kSymbols =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::string id(9, ' ');
  for (char& symbol : id) {
    symbol = kSymbols[bits % kSymbols.size()];
    bits /= kSymbols.size();
  }
  return id;
}

}  // namespace

ReplyParser::ReplyParser(const ReplyRules& rules, Hash128 prompt_hash)
    : rules_(&rules),
      calls_(rules.calls ? &syntax_of(*rules.calls) : nullptr),
      hash_(prompt_hash),
      state_(State::kStart),
      follows_marker_(rules.start == ReplyStart::kReasoningClosed) {
  const bool is_inside = rules.start == ReplyStart::kInReasoning ||
                         (rules.is_harmony() && rules.start == ReplyStart::kReasoningOpened);
  if (!rules.reasoning || rules.start >= ReplyStart::kReasoningClosed) state_ = State::kContent;
  if (rules.reasoning && is_inside) state_ = State::kReasoning;
}

void ReplyParser::push(std::string_view text) {
  const bool was_reasoning = state_ == State::kReasoning;
  unread_ += text;
  advance();
  if (was_reasoning || state_ == State::kReasoning) ++news_.reasoning_tokens;
}

void ReplyParser::finish(std::string_view last_text, bool has_stopped) {
  unread_ += last_text;
  has_ended_ = true;
  advance();
  if (state_ == State::kCall) has_stopped ? end_call(0) : keep_call_as_text();
  if (state_ == State::kHeader) drop_unfinished_header();
  if (follows_marker_ && trim(gap_).empty()) return;
  add_text("", state_ == State::kReasoning ? news_.reasoning : news_.content);
}

AssistantMessage ReplyParser::take() { return std::exchange(news_, {}); }

void ReplyParser::advance() {
  must_wait_ = false;
  for (rest_ = unread_; !rest_.empty() && !must_wait_;)
    rules_->is_harmony() ? step_in_harmony() : step();
  unread_.erase(0, unread_.size() - std::exchange(rest_, {}).size());
}

void ReplyParser::step() {
  if (state_ == State::kStart) return step_at_start();
  if (state_ == State::kReasoning) return step_in_reasoning();
  state_ == State::kContent ? step_in_content() : step_in_call();
}

// False from the moment that it must wait for more text, after which a step does nothing.
bool ReplyParser::is_next(std::string_view marker) {
  if (must_wait_ || marker.empty()) return false;
  if (rest_.starts_with(marker)) return true;
  must_wait_ = !has_ended_ && marker.starts_with(rest_);
  return false;
}

std::string_view ReplyParser::next_of(const Texts& markers) {
  for (const std::string_view marker : markers) {
    if (is_next(marker)) return marker;
  }
  return {};
}

void ReplyParser::move(size_t bytes, std::string& to) {
  to += rest_.substr(0, bytes);
  rest_.remove_prefix(bytes);
}

void ReplyParser::pass_marker(std::string_view marker, State next) {
  rest_.remove_prefix(marker.size());
  state_ = next;
  gap_.clear();
  has_text_ = false;
  follows_marker_ = true;
}

void ReplyParser::add_text(std::string_view text, std::string& to) {
  const bool trims = follows_marker_ && !has_text_;
  to.append(trims ? std::ranges::find_if_not(gap_, is_space) : gap_.begin(), gap_.end());
  to += text;
  gap_.clear();
  has_text_ = true;
  follows_marker_ = follows_call_ = is_announced_ = false;
}

void ReplyParser::step_at_start() {
  const ReasoningSyntax& reasoning = syntax_of(*rules_->reasoning);
  if (is_next(reasoning.opener)) return pass_marker(reasoning.opener, State::kReasoning);
  if (is_next(reasoning.closer)) return pass_marker(reasoning.closer, State::kContent);
  if (must_wait_) return;
  if (is_space(rest_.front())) return move(1, gap_);
  if (rules_->start == ReplyStart::kReasoningOpened) return pass_marker("", State::kReasoning);
  state_ = State::kContent;
}

void ReplyParser::step_in_reasoning() {
  const std::string_view closer = syntax_of(*rules_->reasoning).closer;
  if (is_next(closer)) return pass_marker(closer, State::kContent);
  if (must_wait_) return;
  if (is_space(rest_.front())) return move(1, gap_);
  add_text(rest_.substr(0, 1), news_.reasoning);
  rest_.remove_prefix(1);
}

void ReplyParser::step_in_content() {
  if (step_over_answer_tags() || (calls_ != nullptr && step_between_calls()) || must_wait_) return;
  if (is_space(rest_.front())) return move(1, gap_);
  add_text(rest_.substr(0, 1), news_.content);
  rest_.remove_prefix(1);
}

// They are markers only around an answer that follows the reasoning.
bool ReplyParser::step_over_answer_tags() {
  if (!rules_->reasoning || (!is_in_answer_tags_ && (has_text_ || !follows_marker_))) return false;
  const ReasoningSyntax& syntax = syntax_of(*rules_->reasoning);
  const std::string_view tag = is_in_answer_tags_ ? syntax.answer_closer : syntax.answer_opener;
  if (!is_next(tag)) return false;
  rest_.remove_prefix(tag.size());
  is_in_answer_tags_ = !is_in_answer_tags_;
  follows_marker_ = true;
  return true;
}

// Returns whether what comes next belongs to the syntax of calls.
bool ReplyParser::step_between_calls() {
  if (const std::string_view trailer = follows_call_ ? next_of(calls_->trailers) : "";
      !trailer.empty()) {
    rest_.remove_prefix(trailer.size());
    if (calls_->is_python) is_announced_ = false;  // What follows is text again.
    return true;
  }
  if (is_complete()) return false;
  if (const std::string_view leader = next_of(calls_->leaders); !leader.empty()) {
    move(leader.size(), gap_);
    is_announced_ = true;
    return true;
  }
  if (calls_->opener.empty()) return begins_bare_call();
  if (!is_next(calls_->opener)) return false;
  begin_call();
  return true;
}

// Also takes the bracket that begins a list of such calls.
bool ReplyParser::begins_bare_call() {
  if (must_wait_) return false;
  const char next = rest_.front();
  if (calls_->is_python) {
    if (!is_announced_ || kNotInPythonName.find(next) != std::string_view::npos) return false;
  } else if ((has_text_ && !is_announced_ && !follows_call_) || (next != '{' && next != '[')) {
    return false;
  }
  next == '[' ? move(1, gap_) : begin_call();
  return true;
}

void ReplyParser::begin_call() {
  state_ = State::kCall;
  quote_ = Quote::kNone;
  depth_ = 0;
  move(calls_->opener.size(), call_);
}

void ReplyParser::step_in_call() {
  quote_ == Quote::kNone ? step_outside_quotes() : step_in_quote();
}

// A line break ends a string too, so that a lost quote does not take the next call with it.
void ReplyParser::step_in_quote() {
  const char next = rest_.front();
  if (quote_ == Quote::kEscape) {
    quote_ = Quote::kString;
  } else if (quote_ == Quote::kString) {
    if (next == '\\') quote_ = Quote::kEscape;
    if (next == quote_mark_ || next == '\n') quote_ = Quote::kNone;
  } else if (is_next(calls_->pattern.parameter.closer)) {
    quote_ = Quote::kNone;
  }
  if (!must_wait_) move(1, call_);
}

void ReplyParser::step_outside_quotes() {
  if (is_next(calls_->closer)) return end_call(calls_->closer.size());
  if (is_next(calls_->opener) || !next_of(calls_->leaders).empty()) return keep_call_as_text();
  const ParameterPattern& parameter = calls_->pattern.parameter;
  if (parameter.has_bare_strings() && is_next(parameter.before.front())) quote_ = Quote::kParameter;
  if (must_wait_) return;
  const char next = rest_.front();
  move(1, call_);
  if (next == '"' || (next == '\'' && calls_->is_python)) {
    quote_ = Quote::kString;
    quote_mark_ = next;
  }
  const std::string_view brackets = calls_->is_python ? "()" : "{}";
  if (next == brackets[0]) ++depth_;
  if (next == brackets[1] && --depth_ <= 0 && calls_->closer.empty()) end_call(0);
}

void ReplyParser::end_call(size_t closer_bytes) {
  std::optional<ToolCall> call =
      calls_->read(std::string_view(call_).substr(calls_->opener.size()), rules_->tools);
  move(closer_bytes, call_);
  // Without any marker, only a tool's name tells a call from an answer in JSON.
  const bool is_marked = !calls_->opener.empty() || is_announced_;
  if (!call ||
      (!is_marked && std::ranges::count(rules_->tools, call->name, &ToolSignature::name) == 0))
    return keep_call_as_text();
  hash_ = hash_bytes(std::exchange(call_, {}), hash_);
  if (call->id.empty() || !written_ids_.insert(call->id).second) call->id = call_id(hash_.low);
  news_.tool_calls.push_back(std::move(*call));
  state_ = rules_->is_harmony() ? State::kStart : State::kContent;
  gap_.clear();
  has_called_ = follows_call_ = follows_marker_ = true;
}

void ReplyParser::keep_call_as_text() {
  add_text(std::exchange(call_, {}), news_.content);
  state_ = State::kContent;
}

}  // namespace lockstep::text
