#pragma once

#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json/json.h"
#include "lockstep/request.h"

namespace lockstep {

/// The program at the other end of support/driver.py: one JSON object a line, in and out.
inline void answer_requests(const std::function<Json(const Json&)>& answer) {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    Json reply = Json::Object{};
    try {
      reply.set("result", answer(Json::parse(line)));
    } catch (const Error& error) {
      reply.set("error", error.what());
    }
    std::cout << reply.dump() << '\n' << std::flush;
  }
}

inline std::vector<TokenId> ids_of(const Json& list) {
  std::vector<TokenId> ids;
  for (const Json& id : list.as_array()) ids.push_back(static_cast<TokenId>(id.as_int()));
  return ids;
}

}  // namespace lockstep
