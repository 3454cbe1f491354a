#include "grammar/llguidance.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>

#include "base/error.h"
#include "base/os/file.h"
#include "base/range.h"
#include "sched/token_filter.h"

namespace lockstep::grammar {
namespace {

// Where a grammar allows all that one of these matches, the library sets those tokens' bits without
// a walk. The first four are its own, for JSON. The others are for regexes of words.
constexpr const char* kSlices[] = {R"([\x20\x0A\x0D\x09]+)",
                                   R"([^"\\\x00-\x1F\x7F]{1,10})",
                                   R"([^"\\\x00-\x1F\x7F]{1,30})",
                                   R"([^"\\\x00-\x1F\x7F]+)",
                                   "[A-Za-z ]{1,10}",
                                   "[A-Za-z ]{1,30}",
                                   nullptr};

// The layouts of the library's C interface, at the version that is pinned.
struct TokenizerInit {
  uint32_t vocab_size = 0;
  uint32_t end_token = 0;
  const uint32_t* token_lengths = nullptr;
  const char* token_bytes = nullptr;
  const char* tokenizer_json = nullptr;
  bool tokenize_assumes_string = false;
  void* tokenize = nullptr;
  // With a tokenizer of ours, it would allow only one spelling of a text that the grammar forces.
  bool tokenizes_greedily = true;
  const void* tokenize_argument = nullptr;
  const char* const* slices = kSlices;
};

// The limits count work and not time, so a grammar fails at the same place on every machine.
struct MatcherInit {
  const void* tokenizer = nullptr;
  uint32_t log_buffer_level = 0;
  uint32_t log_stderr_level = 0;
  bool forces_tokens = false;
  bool backtracks = false;
  size_t max_items_in_row = 2'000;
  uint64_t initial_lexer_fuel = 1'000'000;
  uint64_t step_lexer_fuel = 200'000;
  size_t step_max_items = 50'000;
  size_t max_lexer_states = 250'000;
  size_t max_grammar_size = 500'000;
  bool precomputes_large_lexemes = true;
  bool has_verbose_errors = false;
};

// A token that begins with this byte is special: no literal or pattern matches it.
constexpr char kSpecialMark = '\xFF';

void* open_library() {
  const std::filesystem::path folder = install_prefix() / LOCKSTEP_GRAMMAR_DIR;
  void* library = ::dlopen((folder / "host.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail<InvalidArgument>("cannot load the grammar library: {}", ::dlerror());
  const auto version = reinterpret_cast<const char* (*)()>(::dlsym(library, "llg_get_version"));
  constexpr std::string_view kWanted = "llguidance@" LOCKSTEP_LLGUIDANCE_VERSION " ";
  if (version != nullptr && std::string_view(version()).starts_with(kWanted)) return library;
  ::dlclose(library);  // So that the next request looks again.
  fail<InvalidArgument>(
      "structured output needs llguidance {0}, which this installation lacks. Add it with "
      "`python3 -m pip install --no-deps --upgrade --target {1} llguidance=={0}`",
      LOCKSTEP_LLGUIDANCE_VERSION, folder.string());
}

struct Library {
  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(::dlsym(handle, name));
  }

  void* handle = open_library();
  void* (*new_tokenizer)(const TokenizerInit*, char*, size_t) =
      find<void*(const TokenizerInit*, char*, size_t)>("llg_new_tokenizer");
  void (*free_tokenizer)(void*) = find<void(void*)>("llg_free_tokenizer");
  void* (*new_matcher)(const MatcherInit*, const char*, const char*) =
      find<void*(const MatcherInit*, const char*, const char*)>("llg_new_matcher");
  void* (*clone_matcher)(const void*) = find<void*(const void*)>("llg_clone_matcher");
  void (*free_matcher)(void*) = find<void(void*)>("llg_free_matcher");
  int32_t (*consume)(void*, uint32_t) = find<int32_t(void*, uint32_t)>("llg_matcher_consume_token");
  int32_t (*compute_mask)(void*, MaskWord*, size_t) =
      find<int32_t(void*, MaskWord*, size_t)>("llg_matcher_compute_mask_into");
  const char* (*get_error)(void*) = find<const char*(void*)>("llg_matcher_get_error");
};

const Library& library() {
  static const Library kLibrary;
  return kLibrary;
}

// The compiler recurses along chains of rules and of $refs, which a thread's usual stack does not
// survive. Only the part of this one that is touched takes memory.
void run_on_deep_stack(size_t source_bytes, std::function<void()> work) {
  constexpr size_t kStackPerSourceByte = 2048;
  const auto run = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_attr_t attributes;
  ::pthread_attr_init(&attributes);
  ::pthread_attr_setstacksize(&attributes, (8 << 20) + source_bytes * kStackPerSourceByte);
  pthread_t thread{};
  const int error = ::pthread_create(&thread, &attributes, run, &work);
  ::pthread_attr_destroy(&attributes);
  if (error != 0) fail("cannot start a thread to compile a grammar: {}", std::strerror(error));
  ::pthread_join(thread, nullptr);
}

std::string readable_error(std::string_view error) {
  if (error.starts_with("NoExtension")) return "no token of the model continues it";
  if (error.find("grammar.symbols.len()") != std::string_view::npos) return "it is too large";
  // It may go on with a backtrace, or quote a line of any length.
  constexpr size_t kLongest = 400;
  size_t end = std::min({error.find("\n<"), error.size(), kLongest});
  while (end < error.size() && (error[end] & 0xC0) == 0x80) --end;
  return std::string(error.substr(0, end));
}

}  // namespace

// One more token stands for the end, since which tokens stop a sample differs between requests.
Vocabulary::Vocabulary(const text::Tokenizer& tokenizer, int size) {
  const Library& functions = library();
  std::string bytes;
  std::vector<uint32_t> lengths;
  const auto add = [&](const std::string& text, bool is_special) {
    if (is_special) bytes += kSpecialMark;
    bytes += text;
    lengths.push_back(text.size() + (is_special ? 1 : 0));
  };
  for (TokenId token = 0; token < size; ++token) {
    const std::string& text = texts_.emplace_back(tokenizer.bytes_of(token));
    add(text, !text.empty() && !tokenizer.spelling(token, /*skip_special_tokens=*/true));
  }
  add("<end of the text>", /*is_special=*/true);
  const TokenizerInit init{static_cast<uint32_t>(lengths.size()), static_cast<uint32_t>(size),
                           lengths.data(), bytes.data()};
  std::array<char, 1024> error{};
  void* handle = functions.new_tokenizer(&init, error.data(), error.size());
  if (handle == nullptr)
    fail<InvalidArgument>("no grammar can use this tokenizer: {}", readable_error(error.data()));
  handle_.reset(handle, functions.free_tokenizer);
}

Matcher::Matcher(const Vocabulary& vocabulary, const Source& source)
    : handle_(nullptr, library().free_matcher),
      end_token_(static_cast<TokenId>(vocabulary.texts_.size())),
      mask_(end_token_ / kMaskWordBits + 1) {
  if (source.text.find('\0') != std::string::npos)
    fail<InvalidArgument>("it holds a NUL character; write that as \\x00");
  const MatcherInit init{.tokenizer = vocabulary.handle_.get()};
  run_on_deep_stack(source.text.size(), [&] {
    handle_.reset(library().new_matcher(&init, source.notation, source.text.c_str()));
    compute_mask();
  });
  if (const std::string cause = error(); !cause.empty()) throw InvalidArgument(cause);
}

Matcher::Matcher(const Matcher& other)
    : handle_(library().clone_matcher(other.handle_.get()), library().free_matcher),
      end_token_(other.end_token_),
      mask_(other.mask_),
      is_whole_(other.is_whole_) {}

void Matcher::append(TokenId token) {
  library().consume(handle_.get(), token);  // An error stays, and fails the mask too.
  compute_mask();
}

void Matcher::compute_mask() {
  if (library().compute_mask(handle_.get(), mask_.data(), std::span(mask_).size_bytes()) != 0)
    std::ranges::fill(mask_, 0);
  is_whole_ = is_allowed(mask_.data(), end_token_);
  sched::ban_token(mask_, end_token_);
}

std::span<const MaskWord> Matcher::mask() const {
  return std::span(mask_).first(ceil_div(end_token_, kMaskWordBits));
}

std::string Matcher::error() const {
  const char* error = library().get_error(handle_.get());
  return error != nullptr ? readable_error(error) : "";
}

}  // namespace lockstep::grammar
