#include "cli/formats/decompressor.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <span>
#include <utility>

#include "base/error.h"

namespace lockstep::cli {

/// Reads any number of streams in a row, as `cat a.gz b.gz` makes.
class Decompressor::Codec {
 public:
  Codec() = default;
  Codec(const Codec&) = delete;
  Codec& operator=(const Codec&) = delete;
  virtual ~Codec() = default;

  /// Takes what it uses off `input`, and returns the number of bytes written.
  virtual size_t decode(std::string_view& input, std::span<char> output) = 0;

  bool is_within_stream = false;
};

namespace {

constexpr size_t kPieceBytes = 1 << 16;

class Gzip final : public Decompressor::Codec {
 public:
  Gzip() {
    constexpr int kWithGzipHeader = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kWithGzipHeader) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { ::inflateEnd(&stream_); }

  size_t decode(std::string_view& input, std::span<char> output) override {
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = input.size();
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = output.size();
    const int status = ::inflate(&stream_, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status == Z_DATA_ERROR) fail<InvalidArgument>("its gzip data is damaged: {}", stream_.msg);
    if (status != Z_BUF_ERROR) is_within_stream = status != Z_STREAM_END;
    if (status == Z_STREAM_END) ::inflateReset(&stream_);
    input.remove_prefix(input.size() - stream_.avail_in);
    return output.size() - stream_.avail_out;
  }

 private:
  z_stream stream_{};
};

class Zstd final : public Decompressor::Codec {
 public:
  Zstd() {
    if (context_ == nullptr) throw std::bad_alloc();
  }
  ~Zstd() override { ::ZSTD_freeDCtx(context_); }

  size_t decode(std::string_view& input, std::span<char> output) override {
    ZSTD_inBuffer from{input.data(), input.size(), 0};
    ZSTD_outBuffer to{output.data(), output.size(), 0};
    const size_t status = ::ZSTD_decompressStream(context_, &to, &from);
    if (::ZSTD_isError(status) != 0) {
      fail<InvalidArgument>("cannot unpack its zstd data: {}", ::ZSTD_getErrorName(status));
    }
    if (from.pos > 0 || to.pos > 0) is_within_stream = status != 0;
    input.remove_prefix(from.pos);
    return to.pos;
  }

 private:
  ZSTD_DCtx* context_ = ::ZSTD_createDCtx();
};

}  // namespace

Decompressor::Decompressor() = default;
Decompressor::~Decompressor() = default;

// False while the bytes so far may yet become a signature.
bool Decompressor::choose_codec() {
  constexpr std::string_view kGzip = "\x1F\x8B";
  constexpr std::string_view kZstd = "\x28\xB5\x2F\xFD";
  constexpr std::string_view kParallelZstd = "\x50\x2A\x4D\x18";  // A frame that is skipped.
  for (const std::string_view signature : {kGzip, kZstd, kParallelZstd}) {
    if (!ended_ && signature.starts_with(input_)) return false;
    if (!input_.starts_with(signature)) continue;
    if (signature == kGzip) codec_ = std::make_unique<Gzip>();
    if (signature != kGzip) codec_ = std::make_unique<Zstd>();
  }
  return true;
}

std::optional<std::string> Decompressor::next() {
  has_chosen_ = has_chosen_ || choose_codec();
  if (!has_chosen_) return std::nullopt;
  if (input_.empty() && !codec_holds_more_) {
    if (ended_ && codec_ && codec_->is_within_stream) {
      fail<InvalidArgument>("its compressed data is cut short");
    }
    return std::nullopt;
  }
  if (!codec_) return std::exchange(input_, {});

  std::string piece(kPieceBytes, '\0');
  std::string_view unused = input_;
  piece.resize(codec_->decode(unused, piece));
  input_.erase(0, input_.size() - unused.size());
  codec_holds_more_ = piece.size() == kPieceBytes;
  return piece;
}

}  // namespace lockstep::cli
