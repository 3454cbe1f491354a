#pragma once

#include <gtest/gtest.h>

#include <string>

#include "cpu/kernels/kernel_set.h"

/// Runs a suite, whose parameter is a KernelSet, on each that is available.
#define FOR_EACH_KERNEL_SET(Suite)                                              \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(available_kernel_sets()), \
                           [](const auto& set) { return std::string(set.param.name); })
