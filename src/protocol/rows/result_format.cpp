#include "protocol/rows/result_format.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "fields/request_fields.h"
#include "protocol/replies/chat_message.h"

// Rows are printed directly: with all log-probabilities, a tree of Json values would take several
// times the memory of the text.

namespace lockstep::protocol {
namespace {

std::string row_prefix(int64_t index) { return fmt::format("{{\"index\":{},", index); }

// The labels come first, so that a row's last bytes tell a result from an error.
std::string start_row(const RowLabels& labels) {
  std::string out = row_prefix(labels.index);
  if (labels.id) out += fmt::format("\"id\":{},", labels.id->dump());
  if (!labels.extra.empty()) out += fmt::format("\"extra\":{},", Json(labels.extra).dump());
  return out;
}

// As a double, so that it reads back exactly at either width.
std::string format_logprob(float logprob) { return Json(static_cast<double>(logprob)).dump(); }

template <typename Items, typename Append>
void append_list(std::string& out, const Items& items, const Append& append, bool null_first) {
  out += null_first ? "[null" : "[";
  bool needs_comma = null_first;
  for (const auto& item : items) {
    if (std::exchange(needs_comma, true)) out += ',';
    append(item);
  }
  out += ']';
}

struct LogprobsKeys {
  const char* chosen;
  const char* top;
  bool null_first;  // Nothing predicts a prompt's first token.
};

void append_logprobs(std::string& out, const LogprobsKeys& keys, std::optional<int> count,
                     const std::vector<PositionLogprobs>& positions) {
  const auto append_chosen = [&](const PositionLogprobs& at) { out += format_logprob(at.logprob); };
  const auto append_pair = [&](const TokenLogprob& entry) {
    out += fmt::format("[{},{}]", entry.token, format_logprob(entry.logprob));
  };
  const auto append_top = [&](const PositionLogprobs& at) {
    append_list(out, at.top, append_pair, /*null_first=*/false);
  };
  if (!count) return;
  out += fmt::format(",\"{}\":", keys.chosen);
  append_list(out, positions, append_chosen, keys.null_first);
  if (*count == 0) return;
  out += fmt::format(",\"{}\":", keys.top);
  append_list(out, positions, append_top, keys.null_first);
}

void append_sample(std::string& out, const SamplingParams& params, const CompletionOutput& sample) {
  out += fmt::format(R"({{"index":{},"text":{},"token_ids":[{}])", sample.index,
                     Json(sample.text).dump(), fmt::join(sample.token_ids, ","));
  append_logprobs(out, {"token_logprobs", "top_logprobs", false}, params.logprobs, sample.logprobs);
  if (params.return_drawn_logprobs) {
    out += ",\"drawn_logprobs\":";
    const auto append = [&](float logprob) { out += format_logprob(logprob); };
    append_list(out, sample.drawn_logprobs, append, /*null_first=*/false);
  }
  if (sample.message) {
    Json message = message_json(*sample.message);
    message.set("role", "assistant");
    out += ",\"message\":" + message.dump();
  }
  out += fmt::format(R"(,"finish_reason":{},"stop_reason":{})",
                     finish_reason_json(sample.finish_reason).dump(),
                     stop_reason_json(sample.stop_reason).dump());
  if (sample.seed) out += fmt::format(",\"seed\":{}", *sample.seed);
  out += '}';
}

}  // namespace

std::string format_result_row(const RowLabels& labels, const SamplingParams& params,
                              const RequestOutput& output) {
  std::string out = start_row(labels);
  out += fmt::format("\"prompt_token_ids\":[{}]", fmt::join(output.prompt_token_ids, ","));
  append_logprobs(out, {"prompt_logprobs", "prompt_top_logprobs", true}, params.prompt_logprobs,
                  output.prompt_logprobs);
  out += ",\"outputs\":";
  const auto append = [&](const CompletionOutput& sample) { append_sample(out, params, sample); };
  append_list(out, output.outputs, append, /*null_first=*/false);
  out += "}\n";
  return out;
}

std::string format_error_row(const RowLabels& labels, std::string_view error) {
  return fmt::format("{}\"error\":{}}}\n", start_row(labels), Json(error).dump());
}

RowKind classify_row(std::string_view line, int64_t index) {
  if (!line.starts_with(row_prefix(index))) return RowKind::kForeign;
  if (line.ends_with("]}")) return RowKind::kResult;
  return line.ends_with("\"}") ? RowKind::kError : RowKind::kForeign;
}

std::string format_plain_text(int64_t index, const RequestOutput& output) {
  std::string out;
  for (const CompletionOutput& sample : output.outputs) {
    if (index > 0 || sample.index > 0) out += '\n';
    out += sample.text;
    if (sample.finish_reason != FinishReason::kUnfinished) out += '\n';
  }
  return out;
}

}  // namespace lockstep::protocol
