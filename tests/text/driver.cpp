// Answers requests about model folders, one JSON object a line, for the Python tests.

#include "support/driver.h"

#include "text/chat/chat_template.h"
#include "text/tokenizer/output_text.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_config.h"

namespace lockstep::text {
namespace {

/// The pieces that a client would be sent, one per token and one at the end.
Json stream(const Tokenizer& tokenizer, const Json& request) {
  const SamplingParams params{.skip_special_tokens = request.at("skip_special").as_bool()};
  OutputText output(tokenizer, ids_of(request.at("prompt")), params);
  std::vector<std::string> pieces;
  for (const TokenId id : ids_of(request.at("ids"))) {
    output.push(id, true);
    pieces.push_back(output.take());
  }
  output.finish();
  pieces.push_back(output.take());
  return pieces;
}

Json render(const Json& request) {
  Chat chat{request.at("messages").dump(), request.at("variables").dump(),
            request.at("add_generation_prompt").as_bool()};
  if (const Json* field = request.find("continued_field"))
    chat.continued_field = field->as_string();
  const Json& time = request["time"];
  return ChatTemplate::load(request.at("folder").as_string())
      .render(read_conversation(chat),
              time.is_null() ? WallTime::now() : WallTime::parse(time.as_string()));
}

Json answer(const Json& request, std::shared_ptr<const Tokenizer>& tokenizer) {
  const std::string& command = request.at("command").as_string();
  if (command == "render") return render(request);
  if (command == "load") {
    const std::string& folder = request.at("folder").as_string();
    tokenizer = Tokenizer::load(folder, model_type_in(folder));
    return tokenizer != nullptr;
  }
  if (!tokenizer) fail("no tokenizer is loaded");
  if (command == "encode") {
    return tokenizer->encode(request.at("text").as_string(), request.at("add_special").as_bool());
  }
  if (command == "encode_prompt") {
    const auto ids = tokenizer->encode_prompt(request.at("text").as_string(), true,
                                              request.at("limit").as_int());
    return ids ? Json(*ids) : Json();
  }
  if (command == "decode") {
    return tokenizer->decode(ids_of(request.at("ids")), request.at("skip_special").as_bool());
  }
  if (command == "stream") return stream(*tokenizer, request);
  fail("unknown command {}", command);
}

}  // namespace
}  // namespace lockstep::text

int main() {
  std::shared_ptr<const lockstep::text::Tokenizer> tokenizer;
  lockstep::answer_requests(
      [&](const lockstep::Json& request) { return lockstep::text::answer(request, tokenizer); });
}
