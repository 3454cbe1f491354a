#include "text/tokenizer/post_processor.h"

#include <algorithm>

#include "text/tokenizer/component.h"
#include "text/tokenizer/vocabulary.h"

namespace lockstep::text {

PostProcessor::PostProcessor(const Json& config) {
  for (const Json* step : steps_of(config, "processors")) {
    if (type_of(*step) == "TemplateProcessing") {
      wrap_in_template(*step);
    } else if (type_of(*step) != "ByteLevel") {  // It only trims offsets, and we keep none.
      refuse_component("post-processor", *step, "ByteLevel, TemplateProcessing, Sequence");
    }
  }
}

void PostProcessor::wrap_in_template(const Json& config) {
  std::vector<TokenId> front;
  int num_texts = 0;
  for (const Json& item : config.at("single").as_array()) {
    if (item.find("Sequence") != nullptr) {
      ++num_texts;
      continue;
    }
    const std::string& name = item.at("SpecialToken").at("id").as_string();
    for (const Json& id : config.at("special_tokens").at(name).at("ids").as_array()) {
      (num_texts == 0 ? front : after_).push_back(token_id_of(id));
    }
  }
  if (num_texts != 1) {
    fail<InvalidArgument>("TemplateProcessing must hold the text once, not {} times", num_texts);
  }
  before_.insert(before_.begin(), front.begin(), front.end());
}

void PostProcessor::wrap(std::vector<TokenId>& ids) const {
  ids.insert(ids.begin(), before_.begin(), before_.end());
  ids.insert(ids.end(), after_.begin(), after_.end());
}

void PostProcessor::wrap_once(std::vector<TokenId>& ids) const {
  const auto [unmatched, rest] = std::ranges::mismatch(before_, ids);
  if (unmatched == before_.end()) ids.erase(ids.begin(), rest);
  wrap(ids);
}

}  // namespace lockstep::text
