#pragma once

#include <lockstep/plugin/backend.h>

#include <memory>

std::unique_ptr<lockstep::Backend> make_store_backend(const lockstep::BackendRequest& request);
