#pragma once

#include <set>
#include <string>
#include <string_view>

#include "base/hash.h"
#include "lockstep/request.h"
#include "text/reply/syntax.h"

namespace lockstep::text {

/// Takes one sample's text apart as it grows, in linear time. It decides byte by byte, and waits
/// wherever a marker may be beginning, so the result does not depend on how the text is cut.
class ReplyParser {
 public:
  /// The rules must outlive it. The ids of the calls are derived from `prompt_hash`.
  ReplyParser(const ReplyRules& rules, Hash128 prompt_hash);

  /// The whole characters that one more token has settled.
  void push(std::string_view text);
  /// If the sample `has_stopped` rather than run out, its last call may lack the closing marker,
  /// which is a common stop string.
  void finish(std::string_view last_text, bool has_stopped);
  /// What has been settled since the last call.
  AssistantMessage take();

  bool has_called() const { return has_called_; }
  /// Whether the rules allow no more than the sample has.
  bool is_complete() const { return has_called_ && rules_->single_call; }

 private:
  enum class State : uint8_t { kStart, kReasoning, kContent, kCall, kHeader };
  /// Within a call, where a marker is only data.
  enum class Quote : uint8_t { kNone, kString, kEscape, kParameter };

  void advance();
  void step();
  void step_at_start();
  void step_in_reasoning();
  void step_in_content();
  bool step_over_answer_tags();
  bool step_between_calls();
  bool begins_bare_call();
  void step_in_call();
  void step_in_quote();
  void step_outside_quotes();

  // For harmony, in reply_messages.cpp. There kStart is before each message.
  void step_in_harmony();
  void step_between_messages();
  void step_in_header();
  void step_in_message(std::string& to, bool& has_text);
  void begin_message();
  void drop_unfinished_header();

  bool is_next(std::string_view marker);
  std::string_view next_of(const Texts& markers);
  void move(size_t bytes, std::string& to);
  void pass_marker(std::string_view marker, State next);
  void add_text(std::string_view text, std::string& to);
  void begin_call();
  void end_call(size_t closer_bytes);
  void keep_call_as_text();

  const ReplyRules* rules_;
  const CallSyntax* calls_;  // Null if there are to be none.
  Hash128 hash_;
  AssistantMessage news_;
  State state_;

  std::string unread_;
  std::string_view rest_;  // Of `unread_`, while it is being read.
  bool has_ended_ = false;
  bool must_wait_ = false;

  std::string gap_;  // White space and leaders, which go if a call or the reasoning's end follows.
  bool has_text_ = false;        // In the reasoning or the content, whichever is open.
  bool follows_marker_ = false;  // These three: with only the gap in between.
  bool follows_call_ = false;
  bool is_announced_ = false;
  bool has_called_ = false;
  bool is_in_answer_tags_ = false;
  bool has_reasoning_ = false;  // These two: from any of harmony's messages.
  bool has_content_ = false;
  std::set<std::string> written_ids_;

  std::string
      call_;  // From its opener on. Also harmony's header, which may turn out to be a call's.
  Quote quote_ = Quote::kNone;
  char quote_mark_ = '"';
  int depth_ = 0;
};

}  // namespace lockstep::text
