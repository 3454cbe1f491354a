#pragma once

#include <future>
#include <list>
#include <memory>
#include <mutex>

#include "grammar/filter.h"

namespace lockstep::grammar {

/// Whether it has structured_outputs, bad_words or allowed_token_ids.
bool has_constraints(const SamplingParams& params);

/// Turns requests' constraints into filters, and keeps the grammars that were used last. Any thread
/// may use it, and waits for no grammar but its own.
class Compiler {
 public:
  static constexpr size_t kMostGrammars = 128;
  static constexpr size_t kMostSourceBytes = 2 << 20;

  /// The tokenizer may be null.
  Compiler(std::shared_ptr<const text::Tokenizer> tokenizer, int vocab_size)
      : tokenizer_(std::move(tokenizer)), vocab_size_(vocab_size) {}

  /// Null without constraints. The parameters must be valid. Throws InvalidArgument.
  std::shared_ptr<const sched::TokenFilter> compile(const SamplingParams& params) const;
  std::shared_ptr<const Grammar> grammar_of(const StructuredOutputs& wanted) const;

 private:
  struct Entry {
    std::string key;
    std::shared_future<std::shared_ptr<const Grammar>> grammar;
  };

  const text::Tokenizer& tokenizer() const;
  std::shared_ptr<const Vocabulary> vocabulary() const;
  void ban_word(const std::string& word, Constraints& constraints) const;
  void forget_oldest() const;

  std::shared_ptr<const text::Tokenizer> tokenizer_;
  int vocab_size_;
  mutable std::mutex vocabulary_mutex_;
  mutable std::shared_ptr<const Vocabulary> vocabulary_;
  mutable std::mutex cache_mutex_;
  mutable std::list<Entry> cache_;  // The newest first.
};

}  // namespace lockstep::grammar
