#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::cli {

/// Unpacks gzip and zstd, which it knows by their first bytes, and passes on all else as it is.
class Decompressor {
 public:
  class Codec;

  Decompressor();
  ~Decompressor();

  void feed(std::string_view bytes) { input_ += bytes; }
  /// Says that nothing more will be fed.
  void finish() { ended_ = true; }
  /// The next piece, which is small however well it was packed, or nothing until more is fed.
  /// Throws InvalidArgument for data that is damaged or cut short.
  std::optional<std::string> next();

 private:
  bool choose_codec();

  std::string input_;
  std::unique_ptr<Codec> codec_;
  bool has_chosen_ = false;
  bool codec_holds_more_ = false;
  bool ended_ = false;
};

}  // namespace lockstep::cli
