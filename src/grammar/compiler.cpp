#include "grammar/compiler.h"

#include <algorithm>

#include "base/range.h"
#include "base/wire.h"
#include "grammar/source.h"

namespace lockstep::grammar {
namespace {

std::vector<MaskWord> mask_of(const std::vector<TokenId>& allowed, int vocab_size) {
  std::vector<MaskWord> mask(ceil_div(vocab_size, kMaskWordBits), allowed.empty() ? ~0U : 0U);
  for (const TokenId token : allowed) sched::allow_token(mask, token);
  for (TokenId past = vocab_size; past % kMaskWordBits != 0; ++past) sched::ban_token(mask, past);
  return mask;
}

// An opener that is not one token can never open the output.
std::shared_ptr<const Grammar> compile_grammar(const text::Tokenizer& tokenizer,
                                               const std::shared_ptr<const Vocabulary>& vocabulary,
                                               const StructuredOutputs& wanted) try {
  std::string marker = wanted.begins_after;
  std::optional<TokenId> opener;
  if (!marker.empty() && !wanted.if_opened_by.empty()) {
    const std::vector<TokenId> tokens =
        tokenizer.encode(wanted.if_opened_by, /*add_special_tokens=*/false);
    if (tokens.size() == 1 && tokens[0] < std::ssize(vocabulary->texts())) opener = tokens[0];
    if (!opener) marker.clear();
  }
  return std::make_shared<const Grammar>(
      Grammar{vocabulary, {*vocabulary, marker}, {*vocabulary, source_of(wanted)}, opener});
} catch (const InvalidArgument& error) {
  fail<InvalidArgument>("{} cannot be used: {}", kind_of(wanted), error.what());
}

}  // namespace

bool has_constraints(const SamplingParams& params) {
  return params.structured_outputs.is_set() || !params.bad_words.empty() ||
         !params.allowed_token_ids.empty();
}

std::shared_ptr<const sched::TokenFilter> Compiler::compile(const SamplingParams& params) const {
  if (!has_constraints(params)) return nullptr;
  Constraints constraints{mask_of(params.allowed_token_ids, vocab_size_)};
  for (const std::string& word : params.bad_words) ban_word(word, constraints);
  if (params.structured_outputs.is_set())
    constraints.grammar = grammar_of(params.structured_outputs);
  return make_filter(std::move(constraints));
}

// As in vLLM, a word is banned as the tokenizer cuts it, both after a space and without one.
void Compiler::ban_word(const std::string& word, Constraints& constraints) const {
  const size_t start = word.find_first_not_of(' ');
  const std::string bare = start == std::string::npos ? word : word.substr(start);
  for (const std::string& text : {bare, " " + bare}) {
    std::vector<TokenId> tokens = tokenizer().encode(text, /*add_special_tokens=*/false);
    if (tokens.empty() || tokens.back() >= vocab_size_) continue;
    if (tokens.size() == 1) {
      sched::ban_token(constraints.allowed, tokens.back());
    } else {
      constraints.bad_sequences.push_back(std::move(tokens));
    }
  }
}

// The first thread that asks for a grammar's value compiles it, outside the lock.
std::shared_ptr<const Grammar> Compiler::grammar_of(const StructuredOutputs& wanted) const {
  const std::shared_ptr<const Vocabulary> tokens = vocabulary();
  const std::string key = wire::encode(wanted);
  std::unique_lock lock(cache_mutex_);
  if (const auto found = std::ranges::find(cache_, key, &Entry::key); found != cache_.end()) {
    cache_.splice(cache_.begin(), cache_, found);
  } else {
    cache_.push_front({key, std::async(std::launch::deferred, compile_grammar,
                                       std::cref(*tokenizer_), tokens, wanted)});
  }
  const auto grammar = cache_.front().grammar;
  forget_oldest();
  lock.unlock();
  return grammar.get();
}

void Compiler::forget_oldest() const {
  size_t bytes = 0;
  size_t count = 0;
  std::erase_if(cache_, [&](const Entry& entry) {
    bytes += entry.key.size();
    return ++count > kMostGrammars || bytes > kMostSourceBytes;
  });
}

const text::Tokenizer& Compiler::tokenizer() const {
  if (!tokenizer_) {
    fail<InvalidArgument>(
        "the model has no tokenizer.json, which structured output and bad_words need");
  }
  return *tokenizer_;
}

std::shared_ptr<const Vocabulary> Compiler::vocabulary() const {
  const std::lock_guard lock(vocabulary_mutex_);
  if (!vocabulary_) vocabulary_ = std::make_shared<const Vocabulary>(tokenizer(), vocab_size_);
  return vocabulary_;
}

}  // namespace lockstep::grammar
