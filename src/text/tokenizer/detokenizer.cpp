#include "text/tokenizer/detokenizer.h"

#include <algorithm>

#include "text/tokenizer/decoder.h"
#include "text/unicode/utf8.h"

namespace lockstep::text {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens,
                         std::span<const TokenId> context)
    : tokenizer_(&tokenizer), skip_special_tokens_(skip_special_tokens) {
  at_first_token_ = std::ranges::none_of(
      context, [&](TokenId id) { return tokenizer.spelling(id, skip_special_tokens).has_value(); });
  strips_left_ = at_first_token_ ? tokenizer.decoder().leading_strip().count : 0;
}

void Detokenizer::push(TokenId id) {
  const std::optional<std::string_view> token = tokenizer_->spelling(id, skip_special_tokens_);
  if (!token) return;
  const Decoder::Fragment fragment = tokenizer_->decoder().decode(*token, at_first_token_);
  at_first_token_ = false;
  if (fragment.is_fallback_byte) {
    extend_byte_run(fragment.bytes[0]);
  } else {
    close_byte_run();
    append_lossily(fragment.bytes);
  }
}

void Detokenizer::finish() {
  close_byte_run();
  if (!incomplete_.empty()) append(utf8::kReplacement);
  incomplete_.clear();
}

void Detokenizer::append(std::string_view character) {
  if (strips_left_ > 0 && character == tokenizer_->decoder().leading_strip().character) {
    --strips_left_;
    return;
  }
  strips_left_ = 0;
  text_ += character;
}

void Detokenizer::append_lossily(std::string_view bytes) {
  incomplete_ += bytes;
  std::string_view rest = incomplete_;
  while (!rest.empty()) {
    const auto [kind, size] = utf8::scan(rest);
    if (kind == utf8::Sequence::kIncomplete) break;
    append(kind == utf8::Sequence::kWhole ? rest.substr(0, size) : utf8::kReplacement);
    rest.remove_prefix(size);
  }
  incomplete_.erase(0, incomplete_.size() - rest.size());
}

void Detokenizer::extend_byte_run(char byte) {
  if (run_length_++ == 0) run_start_ = text_.size();
  if (run_is_broken_) return append(utf8::kReplacement);
  incomplete_ += byte;
  const utf8::Sequence::Kind kind = utf8::scan(incomplete_).kind;
  if (kind == utf8::Sequence::kInvalid) {
    break_byte_run();
  } else if (kind == utf8::Sequence::kWhole) {
    append(incomplete_);
    incomplete_.clear();
  }
}

void Detokenizer::break_byte_run() {
  text_.resize(run_start_);
  for (size_t i = 0; i < run_length_; ++i) append(utf8::kReplacement);
  incomplete_.clear();
  run_is_broken_ = true;
  ++revision_;
}

void Detokenizer::close_byte_run() {
  if (run_length_ > 0 && !incomplete_.empty()) break_byte_run();
  run_length_ = 0;
  run_is_broken_ = false;
}

}  // namespace lockstep::text
