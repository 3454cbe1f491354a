#pragma once

#include <functional>
#include <string>
#include <vector>

#include "protocol/requests/job.h"

/// The arguments of /generate and VerlEngine.generate(); see docs/reference/verl-engine.md.
namespace lockstep::protocol {

class Fields;

/// What a request says about the replies to one prompt.
struct SglangItem {
  std::string id;
  int n = 1;
  bool input_logprobs = false;
  bool output_logprobs = false;
  bool top_logprobs = false;
  bool listed_logprobs = false;
  bool routed_experts = false;
  bool sampling_mask = false;
  bool top_p_tokens = false;  ///< The same masks, in the form that slime reads.
  int logprob_start = -1;     ///< The first position of the input lists; -1 is the last.
};

/// One prompt of a call.
struct SglangPrompt {
  SglangItem item;
  Request request;  ///< With token ids, and without the things below.
  /// These are left as they were given, since a server must refuse what a trainer may do.
  std::vector<const Json*> images;
  const Json* processor = nullptr;
  const Json* custom_params = nullptr;
  /// Why its text cannot be a prompt, if it cannot. A trainer's other prompts may go on.
  std::string refusal;
};

/// Calls `add` for each prompt, and returns whether they came as a batch. Throws InvalidArgument,
/// also for any field that neither it nor the caller has read.
bool read_sglang_prompts(Fields& fields, const Catalog& catalog, size_t max_prompts,
                         const std::function<void(SglangPrompt)>& add);

struct SglangRequest {
  Job job;
  std::vector<SglangItem> items;
  bool is_batch = false;
};

/// The same under the server's rules and limits. Throws InvalidArgument.
SglangRequest parse_generate(const Json& body, const Catalog& catalog);

}  // namespace lockstep::protocol
