// The input is a model's output, which the parser of every format takes apart.

#include "fuzz/target.h"
#include "text/reply_checks.h"
#include "text/unicode/utf8.h"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace lockstep;
  const std::string_view output = fuzz::as_text(data, size);
  if (!text::utf8::is_valid(output)) return 0;
  for (const text::CallFormat format : text::kCallFormats) {
    const char* fault =
        text::fault_in_parsing(text::rules_for(format, size), output, [&] { return 1 + size % 3; });
    fuzz::require(fault == nullptr, fault);
  }
  return 0;
}
