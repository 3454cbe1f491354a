#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/detokenizer.h"

namespace lockstep::text {

/// The text of one sample as it grows, cut at the first stop string. One that spells out a special
/// token matches even if the text leaves that token out.
class OutputText {
 public:
  /// Uses `stop`, `include_stop_str_in_output` and `skip_special_tokens`. The tokenizer and the
  /// parameters must outlive this. A stop string that is empty or not UTF-8 never matches.
  OutputText(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
             const SamplingParams& params);

  /// If `may_stop` and the token completes stop strings, returns the one that starts first and
  /// ends the text there.
  std::optional<std::string> push(TokenId id, bool may_stop);
  /// Releases incomplete bytes and the text that was held back.
  void finish();
  /// The text that has not been taken yet and can no longer change. It is valid UTF-8, and all
  /// pieces add up to the same text however often this is called.
  std::string take();

  /// Before the first token. They must outlive this.
  void watch_for(std::span<const std::string_view> markers) { markers_ = markers; }
  /// Like take(), for a second reader, which sees the markers even if they are skipped tokens.
  std::string take_with_markers();

 private:
  /// A special token that is left out of the text, and that a stop string or a marker spells out.
  struct Skipped {
    size_t place;
    std::string text;
  };

  /// The last bytes of the text, with the skipped tokens put back.
  struct Tail {
    std::string text;
    std::vector<size_t> places;  ///< In the whole text, of each byte and of the end.
  };

  size_t note_if_skipped(TokenId id);
  void note_if_marker(TokenId id);
  void move_markers_back_to(size_t place);
  Tail tail(size_t end, size_t size) const;
  std::optional<std::string> find_stop(size_t first_new_byte, size_t new_skipped_bytes);
  size_t start_of_possible_stop() const;

  const Tokenizer* tokenizer_;
  Detokenizer detokenizer_;
  std::vector<std::string_view> stops_;
  std::vector<Skipped> skipped_;
  std::vector<std::string_view> stops_with_skipped_;
  bool skips_special_tokens_;
  bool include_stop_;
  bool has_matched_ = false;
  size_t taken_ = 0;
  std::span<const std::string_view> markers_;
  std::vector<Skipped> untaken_markers_;
  size_t taken_with_markers_ = 0;
  std::optional<size_t> end_;  // Known once the text has stopped or finished.
};

}  // namespace lockstep::text
