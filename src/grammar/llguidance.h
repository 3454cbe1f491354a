#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "lockstep/plugin/batch.h"
#include "text/tokenizer/tokenizer.h"

/// The grammar library, llguidance, which is loaded when a request first needs it.
namespace lockstep::grammar {

/// A grammar in a notation that the library reads.
struct Source {
  const char* notation = nullptr;  ///< "json_schema", "regex" or "lark"
  std::string text;
};

/// A model's tokens as the library walks them. Any thread may use it.
class Vocabulary {
 public:
  /// Throws InvalidArgument if the library is missing, and names the command that adds it.
  Vocabulary(const text::Tokenizer& tokenizer, int size);

  /// What each token adds to a text, special ones included.
  const std::vector<std::string>& texts() const { return texts_; }

 private:
  friend class Matcher;

  std::vector<std::string> texts_;
  std::shared_ptr<void> handle_;
};

/// A place in a grammar. A copy shares nothing that changes.
class Matcher {
 public:
  /// Compiles the grammar. Throws InvalidArgument with the cause.
  Matcher(const Vocabulary& vocabulary, const Source& source);
  Matcher(const Matcher& other);
  Matcher& operator=(const Matcher&) = delete;

  /// After a wrong token, or past one of the library's limits, it has an error and allows nothing.
  void append(TokenId token);
  /// For the whole vocabulary.
  std::span<const MaskWord> mask() const;
  /// Whether the text may end here.
  bool is_whole() const { return is_whole_; }
  std::string error() const;

 private:
  void compute_mask();

  std::unique_ptr<void, void (*)(void*)> handle_;
  TokenId end_token_;
  std::vector<MaskWord> mask_;
  bool is_whole_ = false;
};

}  // namespace lockstep::grammar
