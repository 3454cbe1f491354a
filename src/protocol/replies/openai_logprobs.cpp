#include "protocol/replies/openai_logprobs.h"

#include <cmath>
#include <unordered_set>

namespace lockstep::protocol {
namespace {

// JSON has no infinity, and this is OpenAI's stand-in. As a double, a float reads back exactly.
Json to_json(float logprob) { return std::isinf(logprob) ? -9999.0 : static_cast<double>(logprob); }

// vLLM has `token_id` from 0.32 on, and `token` before.
Json::Object token_entry(TokenId token, float logprob, int64_t rank) {
  return {{"token_id", token},
          {"token", TokenNames::by_id(token)},
          {"logprob", to_json(logprob)},
          {"rank", rank}};
}

// The chosen token, and then the other best ones.
template <typename Visit>
void for_each_ranked(const ScoredToken& chosen, const Visit& visit) {
  visit(chosen.token, chosen.logprobs->logprob, chosen.logprobs->rank);
  int64_t rank = 0;
  for (const auto& [token, logprob] : chosen.logprobs->top) {
    ++rank;
    if (token != chosen.token) visit(token, logprob, rank);
  }
}

}  // namespace

std::string OpenAiLogprobs::name(TokenId token) const {
  return tokens_as_ids_ ? TokenNames::by_id(token) : names_.name(token);
}

Json OpenAiLogprobs::for_completion(std::span<const ScoredToken> scored,
                                    const std::vector<int64_t>& text_offsets) const {
  Json::Array tokens;
  Json::Array logprobs;
  Json::Array top;
  for (const ScoredToken& at : scored) {
    tokens.emplace_back(name(at.token));
    logprobs.push_back(at.logprobs != nullptr ? to_json(at.logprobs->logprob) : Json());
    top.push_back(at.logprobs != nullptr ? top_by_name(at) : Json());
  }
  return Json::Object{{"tokens", std::move(tokens)},
                      {"token_logprobs", std::move(logprobs)},
                      {"top_logprobs", std::move(top)},
                      {"text_offset", text_offsets}};
}

// Two tokens can have one text. Then the other goes by its id, since lm-eval needs both the chosen
// token's value and the best.
Json OpenAiLogprobs::top_by_name(const ScoredToken& chosen) const {
  const std::string chosen_name = name(chosen.token);
  std::unordered_set<std::string> taken{chosen_name};
  Json::Object top;
  bool has_chosen = false;
  for (const auto& [token, logprob] : chosen.logprobs->top) {
    const std::string text = name(token);
    const bool is_chosen = token == chosen.token;
    const bool is_free = is_chosen || taken.insert(text).second;
    top.emplace_back(is_free ? text : TokenNames::by_id(token), to_json(logprob));
    has_chosen = has_chosen || is_chosen;
  }
  if (!has_chosen) top.emplace_back(chosen_name, to_json(chosen.logprobs->logprob));
  return top;
}

Json OpenAiLogprobs::for_chat(std::span<const ScoredToken> scored) const {
  Json::Array content;
  for (const ScoredToken& at : scored) {
    Json::Array top;
    for (const auto& [token, logprob] : at.logprobs->top)
      top.emplace_back(chat_entry(token, logprob));
    Json::Object entry = chat_entry(at.token, at.logprobs->logprob);
    entry.emplace_back("top_logprobs", std::move(top));
    content.emplace_back(std::move(entry));
  }
  return Json::Object{{"content", std::move(content)}};
}

Json::Object OpenAiLogprobs::chat_entry(TokenId token, float logprob) const {
  Json::Array bytes;
  for (const unsigned char byte : names_.bytes(token)) bytes.emplace_back(int{byte});
  return {{"token", name(token)}, {"logprob", to_json(logprob)}, {"bytes", std::move(bytes)}};
}

Json OpenAiLogprobs::for_tokens(std::span<const ScoredToken> scored) {
  Json::Array content;
  for (const ScoredToken& at : scored) {
    Json::Array top;
    for_each_ranked(at, [&](TokenId token, float logprob, int64_t rank) {
      top.emplace_back(token_entry(token, logprob, rank));
    });
    Json::Object entry = top.front().as_object();
    entry.emplace_back("top_logprobs", std::move(top));
    content.emplace_back(std::move(entry));
  }
  return Json::Object{{"content", std::move(content)}};
}

Json OpenAiLogprobs::for_prompt(std::span<const ScoredToken> scored) const {
  Json::Array positions;
  for (const ScoredToken& at : scored) {
    positions.push_back(at.logprobs != nullptr ? top_by_id(at) : Json());
  }
  return positions;
}

Json OpenAiLogprobs::top_by_id(const ScoredToken& chosen) const {
  Json::Object entries;
  for_each_ranked(chosen, [&](TokenId token, float logprob, int64_t rank) {
    entries.emplace_back(std::to_string(token), Json::Object{{"logprob", to_json(logprob)},
                                                             {"rank", rank},
                                                             {"decoded_token", name(token)}});
  });
  return entries;
}

}  // namespace lockstep::protocol
