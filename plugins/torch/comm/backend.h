#pragma once

#include <lockstep/plugin/backend.h>

#include "accelerator.h"

namespace lockstep::aten {

/// The vendor's backend or torch's Gloo, or null for another name.
std::unique_ptr<Backend> make_backend(const BackendRequest& request,
                                      const Accelerator& accelerator);

}  // namespace lockstep::aten
