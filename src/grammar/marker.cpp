#include "grammar/marker.h"

namespace lockstep::grammar {

Marker::Marker(const Vocabulary& vocabulary, std::string text)
    : vocabulary_(vocabulary), text_(std::move(text)), overshooting_(text_.size()) {
  if (text_.empty()) return;
  for (TokenId token = 0; token < std::ssize(vocabulary.texts()); ++token) {
    const std::string& bytes = vocabulary.texts()[token];
    if (bytes.empty() || bytes.find(text_.back()) >= bytes.size() - 1) continue;
    for (size_t state = 0; state < text_.size(); ++state) {
      const std::string before_last = text_.substr(0, state) + bytes.substr(0, bytes.size() - 1);
      if (before_last.find(text_) != std::string::npos) overshooting_[state].push_back(token);
    }
  }
}

size_t Marker::advance(size_t state, TokenId token) const {
  const std::string tail = text_.substr(0, state) + vocabulary_.texts()[token];
  size_t matched = text_.size();
  while (!tail.ends_with(std::string_view(text_).substr(0, matched))) --matched;
  return matched;
}

}  // namespace lockstep::grammar
