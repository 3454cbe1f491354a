#pragma once

#include <string>
#include <vector>

#include "server/protocol/job.h"

/// The body of /generate. Its fields are the arguments of VerlEngine.generate(); see docs/rl.md.
namespace lockstep::server {

/// What a request says about the replies to one prompt.
struct SglangItem {
  std::string id;
  int n = 1;
  bool logprobs = false;
  bool top_logprobs = false;
  bool listed_logprobs = false;
  int logprob_start = -1;  ///< The first position of the input lists; -1 is the last.
};

struct SglangRequest {
  Job job;
  std::vector<SglangItem> items;
  bool is_batch = false;
};

/// Throws InvalidArgument.
SglangRequest parse_generate(const Json& body, const Catalog& catalog);

}  // namespace lockstep::server
