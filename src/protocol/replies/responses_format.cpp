#include "protocol/replies/responses_format.h"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <utility>

#include "base/hash.h"

namespace lockstep::protocol {
namespace {

/// The two kinds of item whose text grows.
struct TextKind {
  std::string_view item_type;
  std::string_view id_prefix;
  std::string_view part_type;
};

constexpr TextKind kReasoningItem{"reasoning", "rs", "reasoning_text"};
constexpr TextKind kMessageItem{"message", "msg", "output_text"};

Json text_part_of(const TextKind& kind, std::string_view text) {
  Json part = Json::Object{{"type", kind.part_type}, {"text", text}};
  if (&kind == &kMessageItem) part.set("annotations", Json::Array{});
  return part;
}

/// A whole response is what the last event of its stream would hold, so that the two cannot differ.
class ResponsesFormat final : public ReplyFormat {
 public:
  explicit ResponsesFormat(ResponsesStyle style)
      : style_(std::move(style)), bytes_(std::ssize(style_.settings.dump())) {}

  std::string whole_part(News news, const Usage& /*usage*/) override {
    add(std::move(news.output));
    return final_response().dump();
  }

  std::string whole_end() const override { return ""; }

  std::vector<std::string> events(News news) override {
    is_stream_ = true;
    if (next_event_ == 0) {
      for (const char* type : {"created", "in_progress"})
        emit(type, {{"response", response("in_progress")}});
    }
    add(std::move(news.output));
    if (has_ended()) emit(status(), {{"response", final_response()}});
    return std::exchange(events_, {});
  }

  std::vector<std::string> last_events(const Usage& /*usage*/) override { return {}; }
  bool repeats_samples() const override { return true; }
  int64_t bytes() const override { return bytes_; }

  std::string_view name_of(std::string_view event) const override {
    constexpr std::string_view kStart = R"({"type":")";
    return event.substr(kStart.size(), event.find('"', kStart.size()) - kStart.size());
  }

 private:
  const CompletionOutput& sample() const { return output_.outputs.front(); }
  bool has_ended() const { return sample().finish_reason != FinishReason::kUnfinished; }

  const char* status() const {
    const FinishReason reason = sample().finish_reason;
    const bool is_cut = reason == FinishReason::kLength || reason == FinishReason::kAbort;
    return is_cut ? "incomplete" : "completed";
  }

  void add(RequestOutput piece) {
    const CompletionOutput& news = piece.outputs.front();
    if (news.message) add_text(kReasoningItem, news.message->reasoning);
    add_text(kMessageItem, news.message ? news.message->content : news.text);
    output_.append(std::move(piece));
    if (!has_ended()) return;
    const auto calls = sample().message ? sample().message->tool_calls : std::vector<ToolCall>();
    if (open_ == nullptr && calls.empty()) open(kMessageItem);
    close(status());
    for (const ToolCall& call : calls) add_call(call);
  }

  void add_text(const TextKind& kind, const std::string& text) {
    if (text.empty()) return;
    if (open_ != &kind) open(kind);
    text_ += text;
    emit_for_text("delta", {{"delta", text}});
  }

  void open(const TextKind& kind) {
    close("completed");
    open_ = &kind;
    emit_for_item("output_item.added", {{"item", text_item("in_progress", {})}});
    emit_for_part("content_part.added", {{"part", text_part_of(kind, "")}});
  }

  void close(const char* item_status) {
    if (open_ == nullptr) return;
    const Json part = text_part_of(*open_, text_);
    emit_for_text("done", {{"text", std::exchange(text_, {})}});
    emit_for_part("content_part.done", {{"part", part}});
    finish_item(text_item(item_status, Json::Array{part}));
    open_ = nullptr;
  }

  Json text_item(const char* item_status, Json::Array content) const {
    Json item = Json::Object{{"id", item_id(open_->id_prefix)},
                             {"type", open_->item_type},
                             {"status", item_status},
                             {"content", std::move(content)}};
    open_ == &kMessageItem ? item.set("role", "assistant") : item.set("summary", Json::Array{});
    return item;
  }

  void add_call(const ToolCall& call) {
    const std::string id = item_id("fc");
    Json item =
        Json::Object{{"id", id},          {"type", "function_call"}, {"call_id", call.id},
                     {"name", call.name}, {"arguments", ""},         {"status", "in_progress"}};
    emit_for_item("output_item.added", {{"item", item}});
    emit_for_item("function_call_arguments.delta", {{"item_id", id}, {"delta", call.arguments}});
    emit_for_item("function_call_arguments.done",
                  {{"item_id", id}, {"name", call.name}, {"arguments", call.arguments}});
    item.set("arguments", call.arguments);
    item.set("status", "completed");
    finish_item(std::move(item));
  }

  void finish_item(Json item) {
    emit_for_item("output_item.done", {{"item", item}});
    items_.push_back(std::move(item));
  }

  std::string item_id(std::string_view prefix) const {
    return fmt::format("{}_{:016x}", prefix, hash_bytes(style_.id, {items_.size()}).low);
  }

  void emit_for_text(std::string_view what, Json::Object members) {
    if (open_ == &kMessageItem) members.emplace_back("logprobs", Json::Array{});
    emit_for_part(fmt::format("{}.{}", open_->part_type, what), std::move(members));
  }

  void emit_for_part(std::string_view type, Json::Object members) {
    members.emplace_back("item_id", item_id(open_->id_prefix));
    members.emplace_back("content_index", 0);
    emit_for_item(type, std::move(members));
  }

  void emit_for_item(std::string_view type, Json::Object members) {
    members.emplace_back("output_index", items_.size());
    emit(type, std::move(members));
  }

  void emit(std::string_view type, Json::Object members) {
    if (!is_stream_) return;
    members.emplace(members.begin(), "type", fmt::format("response.{}", type));
    members.emplace_back("sequence_number", next_event_++);
    events_.push_back(Json(std::move(members)).dump());
  }

  Json response(const char* response_status) const {
    Json::Object members{{"id", style_.id},
                         {"object", "response"},
                         {"created_at", created_},
                         {"status", response_status},
                         {"output", items_},
                         {"error", nullptr},
                         {"incomplete_details", nullptr}};
    std::ranges::copy(style_.settings.as_object(), std::back_inserter(members));
    return members;
  }

  Json final_response() const {
    Json reply = response(status());
    if (sample().finish_reason == FinishReason::kLength)
      reply.set("incomplete_details", Json::Object{{"reason", "max_output_tokens"}});
    reply.set("usage", usage());
    reply.set("weight_version", sample().weight_version);
    if (sample().adapter_version != 0) reply.set("adapter_version", sample().adapter_version);
    if (sample().seed) reply.set("seed", *sample().seed);
    if (!style_.return_token_ids) return reply;
    reply.set("prompt_token_ids", output_.prompt_token_ids);
    reply.set("token_ids", sample().token_ids);
    reply.set("token_weight_versions", sample().token_weight_versions);
    return reply;
  }

  Json usage() const {
    const size_t input = output_.prompt_token_ids.size();
    const size_t output = sample().token_ids.size();
    const int reasoning = sample().message ? sample().message->reasoning_tokens : 0;
    // OpenAI counts the writes to its cache that it charges for.
    return Json::Object{
        {"input_tokens", input},
        {"input_tokens_details",
         Json::Object{{"cached_tokens", output_.num_cached_tokens}, {"cache_write_tokens", 0}}},
        {"output_tokens", output},
        {"output_tokens_details", Json::Object{{"reasoning_tokens", reasoning}}},
        {"total_tokens", input + output}};
  }

  const ResponsesStyle style_;
  const int64_t bytes_;
  const int64_t created_ = std::time(nullptr);
  bool is_stream_ = false;
  RequestOutput output_;
  Json::Array items_;  // Those that are done.
  const TextKind* open_ = nullptr;
  std::string text_;  // Of the open item.
  std::vector<std::string> events_;
  int64_t next_event_ = 0;
};

}  // namespace

std::unique_ptr<ReplyFormat> responses_format(ResponsesStyle style) {
  return std::make_unique<ResponsesFormat>(std::move(style));
}

}  // namespace lockstep::protocol
