#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json/json.h"
#include "lockstep/engine.h"
#include "protocol/requests/limits.h"

namespace lockstep::protocol {

/// What reading a request needs to know of the server and its engine.
struct Catalog {
  std::string model_name;
  std::vector<AdapterInfo> adapters;
  int max_model_len = 0;
  int64_t kv_cache_tokens = 0;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;  ///< The engine's.
  std::optional<LogprobsMode> sglang_logprobs_mode;
  Limits limits;
  /// Engine::tokenize_prompt().
  std::function<std::vector<TokenId>(std::string_view text, bool add_special_tokens,
                                     bool will_be_truncated)>
      tokenize;
  /// Engine::default_params().
  std::function<SamplingParams(bool is_chat, SamplingParams)> default_params =
      [](bool /*is_chat*/, const SamplingParams& params) { return params; };
  /// Hears how much memory the job has taken so far, and may throw.
  std::function<void(int64_t bytes)> require_memory = [](int64_t) {};

  /// The adapter that a model's name stands for, or "" for the base model. Throws HttpError.
  std::string adapter_of(const std::optional<std::string>& model) const;
};

/// With the server's default limits. It is inline so that the parsers link without an engine, as
/// their fuzzer needs. The engine must outlive the result.
inline Catalog catalog_of(const Engine& engine) {
  return {.adapters = engine.adapters(),
          .max_model_len = engine.plan().max_model_len,
          .kv_cache_tokens = engine.plan().kv_cache_tokens,
          .tokenize = std::bind_front(&Engine::tokenize_prompt, &engine),
          .default_params = std::bind_front(&Engine::default_params, &engine)};
}

/// Throws HttpError.
[[noreturn]] void fail_unknown_model(std::string_view name);

/// One prompt of a request's body.
struct Query {
  /// By its own id, or by that of one of its samples.
  bool is_named(std::string_view name) const;

  std::string id;  ///< What /abort_request knows it by.
  Request request;
};

std::string sample_id(const std::string& query_id, int n, int sample);

/// The queries of one body, held to the limits as they are added.
class Job {
 public:
  /// Throws InvalidArgument, naming the limit. The engine will open no file or URL for the query.
  void add(Query query, const Catalog& catalog);

  std::vector<Query>& queries() { return queries_; }
  const std::vector<Query>& queries() const { return queries_; }
  int64_t samples() const { return samples_; }
  int64_t bytes() const { return bytes_; }

  bool stream = false;

 private:
  std::vector<Query> queries_;
  int64_t samples_ = 0;
  double logprobs_ = 0;
  int64_t bytes_ = 0;
};

/// A text or a list of ids, or a list of either.
struct Prompts {
  /// It must outlive this. Throws InvalidArgument.
  explicit Prompts(const Json& given, size_t limit = Limits::kPrompts);

  std::vector<const Json*> items;
  bool is_batch = false;
};

std::vector<TokenId> tokens_of(const Json& prompt, const SamplingParams& params,
                               const Catalog& catalog, bool add_special_tokens);

/// 32 hexadecimal digits.
std::string random_id();

}  // namespace lockstep::protocol
